"""The README's picture."""

from itertools import accumulate

from tests.support.scripts import ROOT


def draw_moving_limit(stages, client):
    from matplotlib.figure import Figure  # Slow to import, and the benchmark's workers do not need it.

    limits, lengths = zip(*stages, strict=True)
    edges = [0, *accumulate(lengths)]
    figure = Figure(figsize=(8, 3.2), dpi=130, layout="constrained")
    axes = figure.subplots()
    axes.stairs(limits, edges, baseline=None, color="#bbbbbb", linewidth=5, label="the server's limit")
    times, rates = zip(*client.rates, strict=True)
    axes.step(
        [*times, edges[-1]], [*rates, rates[-1]], where="post", color="#1f6fb4", label="the queue's rate"
    )
    axes.hist(client.refusals, range(edges[-1] + 1), color="#d1495b", label="refused, per second")
    axes.set(xlim=(0, edges[-1]), ylim=(0, None), xlabel="seconds", ylabel="requests per second")
    axes.set_title("http_queue(), told nothing, follows a limit that moves", loc="left")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper center")
    figure.savefig(ROOT / "docs" / "moving-limit.png")

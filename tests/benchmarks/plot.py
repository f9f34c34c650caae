"""Draws the manual's picture from a job on virtual time.

python -m tests.benchmarks.plot
"""

from itertools import accumulate

from matplotlib.figure import Figure

from tests.benchmarks.limiters import MovingLimit
from tests.benchmarks.simulated_api import Api, run_job
from tests.support.scripts import ROOT

STAGES = [(100, 15), (40, 15), (150, 15)]


def main():
    api, rates = Api(refusal_latency=0.05, limiter=MovingLimit(STAGES, burst=10)), []

    def note_rate(event):
        if event.kind == "limit_changed" and event.limit == "rate":
            rates.append((api.clock.now(), event.value))

    run_job(api, sum(limit * seconds for limit, seconds in STAGES), on_event=note_rate)
    draw(STAGES, rates, api.refusals)


def draw(stages, changes, refusals):
    limits, lengths = zip(*stages, strict=True)
    edges = [0, *accumulate(lengths)]
    figure = Figure(figsize=(8, 3.2), dpi=130, layout="constrained")
    axes = figure.subplots()
    axes.stairs(limits, edges, baseline=None, color="#bbbbbb", linewidth=5, label="the server's limit")
    times, rates = zip(*changes, strict=True)
    axes.step(times, rates, where="post", color="#1f6fb4", label="the queue's rate")
    axes.hist(refusals, range(edges[-1] + 1), color="#d1495b", label="refused, per second")
    axes.set(xlim=(0, edges[-1]), ylim=(0, None), xlabel="seconds", ylabel="requests per second")
    axes.set_title("http_queue(), told nothing, follows a limit that moves (simulated)", loc="left")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper center")
    figure.savefig(ROOT / "docs" / "moving-limit.png")


if __name__ == "__main__":
    main()

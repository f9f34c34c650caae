"""Ratios between contenders, measured in turn within one run."""

import gc
import time
import tracemalloc
from statistics import median


def timed(work):
    def measure():
        began = time.perf_counter()
        work()
        return time.perf_counter() - began

    return measure


def traced(work):
    """Bytes still held, and at the peak, when `work` calls the function that it is given."""
    gc.collect()
    tracemalloc.start()
    seen = []
    work(lambda: seen.extend(tracemalloc.get_traced_memory()))
    tracemalloc.stop()
    return seen


def compare(title, ours, theirs, *, per, target=None, rounds=7, unit="µs"):
    """Each contender returns its own measurement. They swap places every round."""
    pairs = []
    for number in range(rounds):
        measured = {}
        for contender in (ours, theirs) if number % 2 else (theirs, ours):
            gc.collect()
            measured[contender] = contender()
        pairs.append((measured[ours], measured[theirs]))
    ratios, scale = [mine / other for mine, other in pairs], (1e6 if unit == "µs" else 1) / per
    mine, other = (median(column) * scale for column in zip(*pairs, strict=True))
    verdict = "" if target is None else f"target {target}: {'met' if median(ratios) <= target else 'MISSED'}"
    spread = f"({min(ratios):.2f} to {max(ratios):.2f})"
    print(
        f"{title:<52}{median(ratios):5.2f} {spread}{mine:8.1f} vs{other:7.1f} {unit:<3}{verdict}", flush=True
    )

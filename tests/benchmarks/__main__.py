"""python -m tests.benchmarks [name ...]"""

import importlib
import os
import platform
import sys

from tests.support.scripts import ROOT

NAMES = [
    "speed",
    "ways_in",
    "pacing",
    "scheduling",
    "unknown_limits",
    "real_limiters",
    "in_flight",
    "simulation",
]
NAMES += [
    "fleet",
    "sharing",
    "attach",
    "downloads",
    "sdks",
    "outage",
    "troubles",
    "journal",
    "kept_calls",
    "batch_peer",
]

if __name__ == "__main__":
    sys.path.append(str(ROOT / "docs" / "examples"))
    chosen = sys.argv[1:] or NAMES
    if unknown := set(chosen) - set(NAMES):
        sys.exit(f"choose among {NAMES}, not {sorted(unknown)}")
    print(f"Python {sys.version.split('|')[0].split('(')[0]}on {platform.machine()}, {os.cpu_count()} cores")
    for name in chosen:
        benchmark = importlib.import_module(f"tests.benchmarks.{name}")
        print(f"\n{name}: {benchmark.__doc__.splitlines()[0]}", flush=True)
        benchmark.main()

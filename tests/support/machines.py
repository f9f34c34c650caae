"""Runs a Hypothesis state machine: briefly and seeded, or at length and at random under `make soak`."""

import os

import pytest
from hypothesis import HealthCheck, settings
from hypothesis.stateful import run_state_machine_as_test

IS_SOAK = bool(os.environ.get("TASKQUEUE_SOAK"))

machine_timeout = pytest.mark.timeout(3600 if IS_SOAK else 300)


def run_machine(machine, *, runs, soak_runs, steps):
    chosen = settings(
        max_examples=soak_runs if IS_SOAK else runs,
        stateful_step_count=steps,
        derandomize=not IS_SOAK,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(machine, settings=chosen)

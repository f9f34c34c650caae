"""`queue.attach(host)` is all that popular SDKs need. TASKQUEUE_SOAK=1 makes the outage last 30 seconds."""

from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import pytest

from tests.support.machines import IS_SOAK

from .one_line import AT_ONCE, ITEMS, JOBS, RATE, run_all

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]


@pytest.fixture(scope="module")
def reports():
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        try:
            return pool.submit(run_all, outage=30 if IS_SOAK else 1.5).result()
        except ModuleNotFoundError as missing:
            pytest.skip(str(missing))


# One test, as each worker of xdist would run all the jobs again.
def test_each_sdk_is_paced_and_loses_nothing_to_a_limit_and_an_outage(reports):
    assert len(reports) == len(JOBS)
    assert {name: report.result for name, report in reports.items()} == dict.fromkeys(reports, ITEMS)
    for name, report in reports.items():
        assert set(report.statuses) == {200, 429, 503}, name
        assert report.task_attempts == 1, name  # No pager began again.
        assert report.requests_started >= len(report.arrivals), name
        # On a busy machine, those that are under way may arrive late and together.
        assert most_in_a_second(report.arrivals) <= RATE + AT_ONCE, name


def most_in_a_second(times):
    return max(sum(start <= time < start + 1 for time in times) for start in times)

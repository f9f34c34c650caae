"""The promises about trouble hold for any mix of limit, outages, bad items, credentials and cap.

A failure shows its plan. `TASKQUEUE_SOAK=1 pytest tests/http/test_any_trouble.py -k "[SEED]"` plays it again.
"""

import math

import pytest

from taskqueue import GaveUp
from tests.support.machines import IS_SOAK

from .troubled import FEW, TIMEOUT, Run, draw_plan

# Each of these showed a fault. A change to the draws voids them.
ONCE_FAILED = [18, 38, 96, 110, 135, 139, 154, 162, 190, 253, 294, 330, 363, 415, 532, 678, 682, 705]
ONCE_FAILED += [524, 767, 791, 812, 828, 833, 834, 877, 938, 1835]
SEEDS = range(1000) if IS_SOAK else [*range(14), *ONCE_FAILED]
TRIES = 9  # With the default retries.
POOL = 8  # The slots that an automatic cap is held to, though it soon has more.
SLACK = 3  # How many times slower than a client that knows the limit.
TO_RECOVER = 60
PATIENCE = 900
TO_FAIL = 150  # "About two minutes."
LONGEST_TAIL = 240  # Four minutes, once only bad items are left.
PROBE_GAP = 12  # "About 10 seconds."


@pytest.mark.parametrize("seed", SEEDS)
def test_promises_hold(seed):
    plan = draw_plan(seed)
    print(plan)
    run = Run(plan)  # It raises if the loop does, or if the job hangs.
    for check in CHECKS:
        check(plan, run)


def every_item_is_yielded_once(plan, run):
    assert (run.yielded if plan.is_ordered else sorted(run.yielded)) == list(range(plan.items))


def no_good_item_is_lost(plan, run):
    assert {item: error for item, (_, error) in run.failed.items() if item not in plan.bad} == {}
    assert run.succeeded.keys() == plan.good


def bad_items_fail_with_their_own_error(plan, run):
    for item in plan.bad:
        _, error = run.failed[item]
        if isinstance(error, GaveUp):
            assert plan.may_fill_cap  # Then only bad items are left at the end, just as in an outage.
            continue
        assert error.request.url.path.startswith(f"/items/{item}/")


def the_given_cap_is_kept(plan, run):
    assert run.most_tasks <= (plan.cap or math.inf)


def the_job_ends_in_time(plan, run):
    assert run.ended <= plan.resets_at + time_allowed(plan, run) + TO_FAIL * bool(plan.bad)


def the_end_follows_the_last_good_item(plan, run):
    calm_at = max([*run.succeeded.values(), *(end for _, end, _ in run.spells), plan.resets_at])
    assert run.ended - calm_at <= LONGEST_TAIL + SLACK * time_for_bad_items(plan) + time_with_no_free_slot(
        plan
    )


def a_lone_bad_item_fails_soon(plan, run):
    # An order holds its error back, and trouble or a spent credential its tries.
    if len(plan.bad) == 1 and not (plan.is_ordered or plan.troubles or plan.spent or plan.may_fill_cap):
        (item,) = plan.bad
        first_try = next(call.began for call in run.calls if call.item == item)
        failed_at, _ = run.failed[item]
        assert failed_at - first_try <= LONGEST_TAIL + TRIES * time_for_a_bad_try(plan)


def a_held_server_is_probed(plan, run):
    if plan.spent and plan.cap:
        return  # Tasks that wait for the reset may have all the slots.
    # The last few items may be backing off instead.
    busy_until = sorted(at for item, at in run.succeeded.items() if item not in plan.spent)[-FEW]
    silent_since = 0.0
    for call in run.calls:
        is_down = any(start + PROBE_GAP < silent_since < end for start, end, _ in run.spells)
        if is_down and call.began < busy_until:
            assert call.began - silent_since <= PROBE_GAP
        silent_since = max(silent_since, call.ended)


def a_spent_credential_stops_no_other(plan, run):
    # A task that waits does count against a cap that the user gave.
    if plan.spent and not plan.cap:
        last = max(at for item, at in run.succeeded.items() if item not in plan.spent)
        assert last <= time_allowed(plan, run)


def a_spent_credential_is_left_alone(plan, run):
    # Only calls that set out before the first refusal came back can have been refused.
    assert run.refusals_of_spent <= min(len(plan.spent), 40)


CHECKS = (
    every_item_is_yielded_once,
    no_good_item_is_lost,
    bad_items_fail_with_their_own_error,
    the_given_cap_is_kept,
    the_job_ends_in_time,
    the_end_follows_the_last_good_item,
    a_lone_bad_item_fails_soon,
    a_held_server_is_probed,
    a_spent_credential_stops_no_other,
    a_spent_credential_is_left_alone,
)


def time_allowed(plan, run):
    """For all the good items, had no credential run out."""
    work = plan.items * time_for(plan, plan.steps * plan.latency) + time_for_bad_items(plan)
    down = sum(end - start + PROBE_GAP + plan.timeout for start, end, _ in run.spells)
    setbacks = 1 + len(plan.troubles) + bool(plan.bad)
    return SLACK * work + down + TO_RECOVER * setbacks + time_with_no_free_slot(plan)


def time_with_no_free_slot(plan):
    """Bad items that fill a given cap look like an outage until patience ends."""
    return 1.5 * PATIENCE * len(plan.bad) / plan.cap if plan.may_fill_cap else 0


def time_for_bad_items(plan):
    return len(plan.bad) * TRIES * time_for(plan, time_for_a_bad_try(plan))


def time_for_a_bad_try(plan):
    return plan.bad_step * plan.latency + (plan.timeout if plan.bad_failure == TIMEOUT else plan.latency)


def time_for(plan, seconds):
    """What one run of a task that takes so long adds to the job."""
    return max(seconds / min(plan.cap or POOL, plan.at_once), plan.steps / plan.rate)

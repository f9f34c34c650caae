"""The state machine of shared limits, on Redis."""

from tests.shared.test_state_machine import *  # noqa: F403

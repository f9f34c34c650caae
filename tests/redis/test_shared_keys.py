"""The contract of shared limits for each key, on Redis."""

from tests.shared.test_keys import *  # noqa: F403

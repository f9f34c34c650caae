"""The contract of pickling and forking, on Redis."""

from tests.shared.test_processes import *  # noqa: F403

"""Running one test for each library."""

import pytest

from taskqueue import Backoff, Retry
from tests.http.attached import DRIVERS, OTHER_DRIVERS

THRICE = Retry(2, backoff=Backoff.fixed(0))
LIBRARIES = DRIVERS | OTHER_DRIVERS
AWS = ("botocore", "aiobotocore")
NEED_EXTRAS = ("httplib2", *AWS)


def libraries(*, but=()):
    names = (name for name in LIBRARIES if name not in but)
    params = [pytest.param(name, marks=[pytest.mark.slow] * (name in NEED_EXTRAS)) for name in names]
    return pytest.mark.parametrize("library", params)


def seen_by(queue):
    requests = queue.stats().requests
    return requests.started if requests else 0

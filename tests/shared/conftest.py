"""The contract of shared limits. Here it runs on a file, and tests/redis runs it again on a server."""

import pytest

from .stores import InFile


@pytest.fixture
def store(tmp_path):
    return InFile(tmp_path)


@pytest.fixture
def shared(store):
    return lambda rate, name="api": store.module.SharedRate(rate, name=name, **store.where)


@pytest.fixture
def cap(store):
    return lambda count, name="api": store.module.SharedConcurrency(count, name=name, **store.where)

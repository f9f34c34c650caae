import pytest

from tests.support.scripts import run_python


@pytest.mark.parametrize("loop", ["asyncio", "uvloop"])
def test_a_short_storm(loop, monkeypatch):
    # Coverage keeps objects for every thread that ever ran, which would look like a leak.
    monkeypatch.delenv("COVERAGE_PROCESS_CONFIG", raising=False)
    pytest.importorskip(loop)
    done = run_python(
        "-m", "tests.soak.storm", "40000", "--seed", "1", *["--uvloop"] * (loop == "uvloop"), timeout=110
    )
    assert (done.returncode, done.stderr) == (0, ""), done.stderr

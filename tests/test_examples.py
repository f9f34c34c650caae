"""The programs in docs/examples, with smaller batches."""

import csv
import os

import adaptive_rate
import crawler
import downloads
import killed_and_resumed
import pytest
import token_limits
import unknown_limit

from tests.streams.labelling import reviews_and_api, start_example


def test_unknown_limit(capsys):
    pytest.importorskip("tqdm")
    pages = unknown_limit.main(calls=150)
    assert len(pages) == 150 and all(url.endswith(page.decode()) for url, page in pages.items())
    assert "Lost: 0" in capsys.readouterr().out


def test_downloads():
    for damaged, failed, peak in downloads.main():
        assert (damaged, failed) == (0, ["/missing.py"]) and peak <= downloads.CAP


def test_adaptive_rate():
    rates, lost = adaptive_rate.main(calls=80)
    assert rates and lost == 0


def test_token_limits():
    prompts, answers = token_limits.main(count=30)
    assert answers == [prompt.upper() for prompt in prompts]


def test_the_llm_batch_is_killed_and_resumed(capfd):
    pytest.importorskip("openai")
    labelled, twice = killed_and_resumed.main(rows=120)
    assert sorted(labelled) == [n for n in range(1, 121) if n != killed_and_resumed.BAD_ROW] and twice < 60
    output = capfd.readouterr()
    assert "Row 7 failed: BadRequestError" in output.out and "Traceback" not in output.err


def test_the_frame_is_killed_resumed_and_not_paid_for_again(tmp_path, capfd):
    for package in ("openai", "pandas", "tqdm"):
        pytest.importorskip(package)
    with reviews_and_api(tmp_path, rows=int(os.environ.get("LABELLED_ROWS", 80))) as api:
        with start_example(tmp_path, api) as job:
            is_halfway = api.is_halfway.wait(100)
            job.kill()
        assert is_halfway
        api.is_open.set()
        paid = []
        for _ in range(2):  # The second run reads the columns that the first wrote.
            assert start_example(tmp_path, api).wait() == 0
            with open(tmp_path / "reviews.csv") as file:
                assert [row["mood"] for row in csv.DictReader(file)] == api.moods()
            paid.append(len(api.billed))
    assert paid[0] == paid[1] < api.rows + 70
    assert api.billed.count(0) == 1
    assert "Traceback" not in capfd.readouterr().err


def test_crawler():
    assert len(crawler.main(pages=12)) == 3 * 12

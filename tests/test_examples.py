"""The programs in docs/examples, with smaller batches."""

import adaptive_rate
import crawler
import downloads
import killed_and_resumed
import pytest
import token_limits
import unknown_limit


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


def test_crawler():
    assert len(crawler.main(pages=12)) == 3 * 12

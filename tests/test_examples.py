"""The programs in docs/examples, with smaller batches."""

import adaptive_rate
import crawler
import downloads
import llm_batch
import pytest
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


def test_llm_batch():
    prompts, answers = llm_batch.main(count=30)
    assert answers == [prompt.upper() for prompt in prompts]


def test_crawler():
    assert len(crawler.main(pages=12)) == 3 * 12

"""Code that catches its client's error also catches `GaveUp`, whether to fall back or to swallow it."""

import pytest

from taskqueue import GaveUp

from .jobs import httpx, now, run_attached

ITEMS = range(200)


def dead_primary(_, request):
    return httpx.ConnectError if request.url.host == "primary.example" else 200


def asking(client, hosts):
    async def ask(item):
        for host in hosts:
            try:
                return (await client.get(f"https://{host}.example/{item}")).url.host
            except httpx.TransportError:
                pass
        return "no answer"

    return ask


def test_a_job_falls_back_to_its_backup_and_stores_that(tmp_path):
    async def job(queue, client):
        stream = queue.stream_async(asking(client, ["primary", "backup"]), ITEMS, journal=tmp_path / "file")
        return [task.result() async for _, task in stream], now()

    (results, end), _ = run_attached(job, dead_primary, patience=5)
    assert results == ["backup.example"] * len(ITEMS)
    assert end < 60
    (again, _), sent = run_attached(job, dead_primary, patience=5)
    assert (again, sent) == (results, [])


def test_a_job_that_swallows_the_error_raises_and_stores_nothing_wrong(tmp_path):
    yielded = []

    async def job(queue, client):
        yielded.clear()
        async for _, task in queue.stream_async(
            asking(client, ["primary"]), ITEMS, journal=tmp_path / "file"
        ):
            yielded.append(task.result())

    with pytest.raises(GaveUp):
        run_attached(job, dead_primary, patience=5)
    assert "no answer" in yielded
    run_attached(job, patience=5)
    assert yielded == ["primary.example"] * len(ITEMS)

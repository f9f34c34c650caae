"""Many calls through an API that never says what its limit is."""

import time
from urllib.request import urlopen

from servers import Bucket, limited, serve

from taskqueue import http_queue


def fetch(url):
    with urlopen(url, timeout=30) as response:
        return response.read()


def fetch_all(urls):
    pages = {}
    with http_queue() as queue:
        for url, task in queue.stream(fetch, urls, progress=True):
            pages[url] = task.result()
    return pages, queue.stats()


def main(calls=1500):
    limit = Bucket(rate=100, burst=10)
    print(
        f"{calls:,} calls to a server that allows {limit.rate} a second. The queue is told nothing.",
        flush=True,
    )
    with serve(limited(limit, latency=0.05)) as api:
        began = time.monotonic()
        pages, stats = fetch_all([f"{api}/users/{n}" for n in range(calls)])
        took = time.monotonic() - began
    print(
        f"Limit found: {stats.rate:.0f}/s. Goodput: {len(pages) / took / limit.rate:.1%} of the limit. "
        f"Refused: {stats.failed / stats.started:.1%}. Lost: {calls - len(pages)}."
    )
    return pages


if __name__ == "__main__":
    main()

"""A polite crawler: each host has its own limits, so a slow or busy one delays no other."""

import time
from contextlib import ExitStack
from urllib.parse import urlsplit

from servers import Bucket, serve
from unknown_limit import fetch

from taskqueue import KeyLimits, http_queue


def host_of(url):
    return urlsplit(url).netloc


def crawl(roots):
    """Returns when each page was fetched."""
    fetched, seen = {}, dict.fromkeys(roots)

    def visit(url):
        links = fetch(url).decode().split()
        fetched[url] = time.monotonic()
        for link in (f"http://{host_of(url)}{path}" for path in links):
            if seen.setdefault(link, claim := object()) is claim:  # Atomic, so each link is added once.
                by_host.fire(visit, link)

    with http_queue(per_key=KeyLimits(concurrency=2, rate="20/s")) as queue:
        by_host = queue.options(key=host_of)
        for root in roots:
            by_host.fire(visit, root)
    return fetched


def site(pages, limit, latency):
    def answer(path, _):
        if not limit.take():
            return 429, b"", {"Retry-After": 1}
        time.sleep(latency)
        number = int(path[1:])
        return 200, " ".join(f"/{n}" for n in (1, 2 * number, 2 * number + 1) if n <= pages).encode(), {}

    return answer


def main(pages=40, names=("quick", "slow", "busy")):
    kinds = {"quick": (Bucket(20, 4), 0.01), "slow": (Bucket(20, 4), 0.25), "busy": (Bucket(5, 8), 0.01)}
    with ExitStack() as servers:
        hosts = {name: servers.enter_context(serve(site(pages, *kinds[name]))) for name in names}
        began = time.monotonic()
        fetched = crawl([f"{host}/1" for host in hosts.values()])
    for name, host in hosts.items():
        times = [at - began for url, at in fetched.items() if host_of(url) == host_of(host)]
        print(f"{name:>6} host: {len(times)} pages in {max(times):.2f} s, {kinds[name][0].refusals} refused")
    return fetched


if __name__ == "__main__":
    main()

"""An adaptive rate that falls while a server is struggling, and recovers with it."""

from servers import Bucket, limited, serve
from unknown_limit import fetch

from taskqueue import AdaptiveRate, Backoff, Retry, TaskQueue, aimd


def main(calls=420):
    limit, rates = Bucket(rate=200, burst=10), []
    rate = AdaptiveRate(2, 30, per=0.25, strategy=aimd(3), errors_per_interval=2, on_change=rates.append)
    retry = Retry(30, backoff=Backoff.fixed(0.1))
    print("An adaptive rate, against a server that answers 429 for part of the batch.", flush=True)
    with serve(limited(limit, latency=0.01)) as api, TaskQueue(16, rate=rate, retry=retry) as queue:
        succeeded = 0
        for _, task in queue.stream(fetch, [f"{api}/{n}" for n in range(calls)]):
            succeeded += task.exception() is None
            limit.rate = 20 if 0.3 < succeeded / calls < 0.4 else 200
    print("  starts per quarter second:", *rates)
    print(f"  {succeeded} of {calls} succeeded, after {limit.refusals} refusals")
    return rates, calls - succeeded


if __name__ == "__main__":
    main()

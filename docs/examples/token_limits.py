"""A batch for a language-model API that limits both requests and tokens."""

import json
import random
import time
from urllib.request import urlopen

from servers import Bucket, serve

from taskqueue import Rate, current, http_queue

REQUESTS_A_MINUTE, TOKENS_A_MINUTE, MAX_TOKENS = 3_000, 600_000, 300


def estimate(api, prompt):
    return {"tokens": len(prompt) // 4 + MAX_TOKENS}


def complete(api, prompt):
    with urlopen(f"{api}/complete", json.dumps({"prompt": prompt}).encode(), timeout=30) as response:
        reply = json.load(response)
    current().set_cost(tokens=reply["usage"]["total_tokens"])  # Give back what the estimate did not need.
    return reply["text"]


def complete_all(api, prompts):
    limits = [Rate(REQUESTS_A_MINUTE, per=60), Rate(TOKENS_A_MINUTE, per=60, unit="tokens")]
    with http_queue(rate=limits) as queue:
        return list(queue.options(cost=estimate).map(complete, [api] * len(prompts), prompts))


def main(count=400):
    requests, tokens = Bucket(REQUESTS_A_MINUTE / 60, 10), Bucket(TOKENS_A_MINUTE / 60, 2000)
    draw = random.Random(1)

    def model(_, body):
        prompt = json.loads(body)["prompt"]
        used = len(prompt) // 4 + draw.randint(20, MAX_TOKENS)
        if not (requests.take() and tokens.take(used)):
            return 429, b"", {}
        time.sleep(0.05)
        return 200, json.dumps({"text": prompt.upper(), "usage": {"total_tokens": used}}).encode(), {}

    prompts = ["word " * draw.randint(20, 300) for _ in range(count)]
    with serve(model) as api:
        began = time.monotonic()
        answers = complete_all(api, prompts)
        took = time.monotonic() - began
    refused = requests.refusals + tokens.refusals
    print(
        f"{len(answers)} answers: {tokens.spent / took / tokens.rate:.1%} of the token limit, "
        f"{count / took / requests.rate:.0%} of the request limit, {refused / (count + refused):.1%} refused"
    )
    return prompts, answers


if __name__ == "__main__":
    main()

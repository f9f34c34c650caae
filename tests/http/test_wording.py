"""Refusals and spent credit are known by what they say. Each kind has near misses that must not count."""

import json

import pytest

from taskqueue import Backoff, GaveUp, Retry, http_queue
from taskqueue.http._quotas import stated_quotas

from .jobs import httpx, run_attached
from .server import Answer

REFUSAL = "it is sent again"
SPENT = "the queue gives up"
ANSWER = "the caller gets it"
WAIT = {"Retry-After": "5"}
SOME_LEFT = {
    "Retry-After": "60",
    "X-RateLimit-Limit": "9",
    "X-RateLimit-Remaining": "7",
    "X-RateLimit-Reset": "61",
}
PROMPT = "why was the call limit reached"


def error(message, **fields):
    return {"error": {"message": message, **fields}}


def aws(kind, message):
    return {"__type": kind, "message": message}


REPLIES = {
    "OpenRouter, too much in flight": (402, WAIT, error("openrouter_in_flight_budget"), REFUSAL),
    "OpenRouter, no credit": (402, {}, error("Insufficient credits. Add more.", code=402), SPENT),
    "OpenRouter, a key's limit": (403, {}, error("Key limit exceeded (total limit).", code=403), SPENT),
    "OpenRouter, a budget": (403, {}, error("Workspace monthly budget of $5.00 exceeded."), SPENT),
    "OpenRouter, moderation": (403, {}, error("Your input was flagged", code=403), ANSWER),
    "Gemini, prepayment": (429, {}, error("Your prepayment credits are depleted."), SPENT),
    "Gemini, a cap": (429, {}, error("Your project has exceeded its monthly spending cap."), SPENT),
    "Gemini, busy": (429, {}, error("Resource has been exhausted", status="RESOURCE_EXHAUSTED"), REFUSAL),
    "xAI": (
        429,
        {},
        {"error": "Your team has either used all available credits or reached its limit."},
        SPENT,
    ),
    "xAI, as a 403": (403, {}, {"error": "Your team has used all available credits."}, SPENT),
    "Bedrock, a day": (429, {}, aws("ThrottlingException", "Too many tokens per day, please wait."), SPENT),
    "Bedrock, for now": (429, {}, aws("ThrottlingException", "Too many tokens, please wait."), REFUSAL),
    "Cohere, a month": (429, {}, {"message": "A Trial key is limited to 1000 API calls / month."}, SPENT),
    "Cohere, a minute": (429, {}, {"message": "A Trial key is limited to 40 API calls / minute."}, REFUSAL),
    "a day, with a wait": (429, WAIT, error("Too many tokens per day"), REFUSAL),
    "Anthropic": (400, {}, error("You have reached your specified workspace API usage limits."), SPENT),
    "Anthropic, too long": (400, {}, error("Prompt is too long: the token limit is exceeded"), ANSWER),
    "AWS, a throttle": (400, {}, aws("LimitExceededException", "Rate exceeded for stream"), REFUSAL),
    "AWS, a hard quota": (400, {}, aws("LimitExceededException", "You have too many repositories"), ANSWER),
    "Alibaba": (429, {}, error("Allocated quota exceeded", code="insufficient_quota"), REFUSAL),
    "Stripe": (402, {}, error("Your card has insufficient funds.", code="card_declined"), ANSWER),
    "Stripe, a card's limit": (402, {}, error("The card has exceeded its credit limit"), ANSWER),
    "a customer's balance": (400, {}, error("Insufficient balance for this transfer"), ANSWER),
    "MediaWiki": (200, WAIT, {"error": {"code": "maxlag", "lag": 7}, "servedby": "mw1"}, REFUSAL),
    "MediaWiki, another error": (200, {}, {"error": {"code": "badtitle"}, "servedby": "mw1"}, ANSWER),
    "data beside an error": (200, WAIT, {"error": "partly", "items": [1]}, ANSWER),
    "a job that is not ready": (200, WAIT, {"status": "running", "error": None}, ANSWER),
    "slowapi, a bad request": (422, SOME_LEFT, {"detail": "Bad"}, ANSWER),
    "slowapi, a good one": (200, SOME_LEFT, {"ok": True}, ANSWER),
    "a wait on any 4xx": (420, WAIT, {}, REFUSAL),
    "a wait on a conflict": (409, WAIT, {}, REFUSAL),
    "a wait on a 404": (404, WAIT, {}, ANSWER),
    "a wait on a 408": (408, WAIT, {}, ANSWER),
    "a wait on a 502": (502, WAIT, {}, ANSWER),
    "a message": (400, {}, error("User request limit reached"), REFUSAL),
    "a code": (403, {}, {"errors": [{"reason": "userRateLimitExceeded"}]}, REFUSAL),
    "a code in capitals": (400, {}, {"code": "TOO_MANY_REQUESTS"}, REFUSAL),
    "plain text": (403, {}, "You have hit the rate limit", REFUSAL),
    "XML": (400, {}, "<Error><Message>Rate limit exceeded</Message></Error>", REFUSAL),
    "the input, quoted": (400, {}, error("Unknown value 'too many requests'"), ANSWER),
    "the input, unquoted": (400, {}, error(f"Cannot parse: {PROMPT}"), ANSWER),
    "the input, in a field": (422, {}, {"detail": [{"msg": "Bad", "input": "too many requests"}]}, ANSWER),
    "a limit that is only named": (400, {}, error("The rate limit must be a number"), ANSWER),
    "a batch that is too large": (400, {}, error("Too many requests in one batch"), ANSWER),
}


@pytest.mark.parametrize(("status", "headers", "body", "meaning"), REPLIES.values(), ids=REPLIES)
def test_what_a_reply_to_a_post_means(status, headers, body, meaning):
    content = {"text": body} if isinstance(body, str) else {"json": body}
    # It comes twice, as one order that is turned down may lack a balance of its own.
    replies = (httpx.Response(status, headers=headers, **content) for _ in range(2))

    async def job(queue, client):
        first = await client.post("/orders", json={"note": PROMPT})
        try:
            await client.post("/orders", json={"note": PROMPT})
            await client.post("/orders")
        except GaveUp:
            return SPENT
        return REFUSAL if first.status_code == 201 else ANSWER

    assert run_attached(job, lambda *_: next(replies, 201))[0] == meaning


@pytest.mark.parametrize("status", [408, 500, 502])
def test_a_wait_that_a_fault_names_is_obeyed(status):
    replies = iter([httpx.Response(status, headers={"Retry-After": "40"})])
    _, sent = run_attached(lambda queue, client: client.get("/"), lambda *_: next(replies, 200))
    assert sent[1][0] - sent[0][0] >= 40


@pytest.mark.parametrize(("served", "calls"), [("never", 50), ("once", 200)])
def test_fifty_404s_for_a_model_that_was_never_served_are_enough(served, calls):
    statuses = iter([200] * (served == "once"))

    async def job(queue, client):
        for _ in range(200):
            try:
                await client.post("/v1/chat/completions", json={"model": "smal"})
            except GaveUp as error:
                return str(error)

    reason, sent = run_attached(job, lambda *_: next(statuses, 404))
    assert len(sent) == calls
    assert served == "once" or "model" in reason


def test_404s_for_pages_are_no_reason_to_give_up():
    async def job(queue, client):
        return [(await client.get(f"/{page}")).status_code for page in range(200)]

    assert run_attached(job, lambda *_: 404)[0] == [404] * 200


def test_a_wikis_refusals_are_not_stored(server, session, tmp_path):
    lagging = Answer(200, {"Retry-After": "0"}, json.dumps({"error": {"code": "maxlag"}}).encode())
    endpoint = server.script(*[lagging, lagging, Answer(200, body=b'{"edit": "done"}')] * 10)

    def edit(page):
        return session.post(endpoint.url, {"page": page}).json()

    with http_queue(1, rate=None, retry=Retry(9, backoff=Backoff.fixed(0))) as queue:
        results = [task.result() for _, task in queue.stream(edit, range(10), journal=tmp_path / "edits")]
    assert results == [{"edit": "done"}] * 10


def test_mistrals_quota_is_one_of_requests():
    (quota,) = stated_quotas({"x-ratelimit-limit-req-minute": "60", "x-ratelimit-remaining-req-minute": "59"})
    assert (quota.unit, quota.limit, quota.window) == (None, 60, 60)

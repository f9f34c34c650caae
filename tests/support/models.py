"""One mock for the models of many services, plain and streamed. No two of its answers are alike."""

import base64
import gzip
import json
import struct
import threading
import zlib
from collections import Counter
from contextlib import contextmanager

from servers import serve

JSON = {"Content-Type": "application/json"}
EVENTS = {"Content-Type": "text/event-stream"}
AWS_EVENTS = {"Content-Type": "application/vnd.amazon.eventstream"}
COOKIE = "a-cookie-of-the-server"
OUTPUT_TOKENS = 7


class Models:
    """Attributes:
    prompts: Those that it has answered, and so charged for.
    charged: The tokens that it has charged for, by unit.
    before: Is given each prompt first. It may wait, and may return a reply to send in place of the answer.
    """

    def __init__(self, is_zipped=False):
        self.prompts = []
        self.charged = Counter()
        self.before = lambda prompt: None
        self._is_zipped = is_zipped
        self._lock = threading.Lock()

    @contextmanager
    def serving(self):
        with serve(self.answer) as self.url:
            yield self

    def answer(self, path, body):
        call = json.loads(body)
        prompt = _last_text(
            call.get("messages") or call.get("contents") or call.get("input") or call["prompt"]
        )
        if (reply := self.before(prompt)) is not None:
            return reply
        tokens = len(prompt)
        with self._lock:
            self.prompts.append(prompt)
            self.charged.update(input_tokens=tokens, output_tokens=OUTPUT_TOKENS)
            text = f"{prompt} #{len(self.prompts)}"
        service = next(it for ending, it in _SERVICES.items() if path.partition("?")[0].endswith(ending))
        body, headers = service(call, text, tokens)
        headers = headers | {"Set-Cookie": f"id={COOKIE}", "X-Request-Id": "7"}
        if self._is_zipped:
            return 200, gzip.compress(body), headers | {"Content-Encoding": "gzip"}
        return 200, body, headers


def _last_text(part):
    while not isinstance(part, str):
        part = (
            part[-1] if isinstance(part, list) else part.get("content") or part.get("parts") or part["text"]
        )
    return part


def _json(document, **headers):
    return json.dumps(document).encode(), JSON | headers


def _events(*events, end=""):
    lines = (f"event: {it.get('type')}\n" * ("type" in it) + f"data: {json.dumps(it)}\n\n" for it in events)
    return ("".join(lines) + end).encode(), EVENTS


def _aws_events(*events):
    body = b""
    for name, document in events:
        fields = {":event-type": name, ":message-type": "event", ":content-type": "application/json"}
        headers = b"".join(
            bytes([len(key)]) + key.encode() + struct.pack(">BH", 7, len(value)) + value.encode()
            for key, value in fields.items()
        )
        payload = json.dumps(document).encode()
        prelude = struct.pack(">II", 16 + len(headers) + len(payload), len(headers))
        message = prelude + struct.pack(">I", zlib.crc32(prelude)) + headers + payload
        body += message + struct.pack(">I", zlib.crc32(message))
    return body, AWS_EVENTS


def _chat(call, text, tokens):
    usage = {
        "prompt_tokens": tokens,
        "completion_tokens": OUTPUT_TOKENS,
        "total_tokens": tokens + OUTPUT_TOKENS,
    }
    if call["model"].startswith("router/"):
        usage["cost"] = tokens / 1000
    message = {"role": "assistant", "content": text}
    reason = "stop"
    if call.get("tools") and call["messages"][-1]["role"] != "tool":
        function = {"name": call["tools"][0]["function"]["name"], "arguments": json.dumps({"text": text})}
        message = {
            "role": "assistant",
            "tool_calls": [{"index": 0, "id": "1", "type": "function", "function": function}],
        }
        reason = "tool_calls"
    about = {"id": "1", "created": 1, "model": call["model"], "object": "chat.completion"}
    if not call.get("stream"):
        return _json(
            about | {"choices": [{"index": 0, "finish_reason": reason, "message": message}], "usage": usage}
        )
    about["object"] += ".chunk"
    chunks = [
        about | {"choices": [{"index": 0, "finish_reason": None, "delta": message}]},
        about | {"choices": [{"index": 0, "finish_reason": reason, "delta": {}}]},
    ]
    if call.get("stream_options", {}).get("include_usage"):
        chunks.append(about | {"choices": [], "usage": usage})
    return _events(*chunks, end="data: [DONE]\n\n")


def _responses(call, text, tokens):
    usage = {"input_tokens": tokens, "output_tokens": OUTPUT_TOKENS, "total_tokens": tokens + OUTPUT_TOKENS}
    output = [{"type": "message", "content": [{"type": "output_text", "text": text}]}]
    response = {"id": "1", "model": call["model"], "status": "completed", "error": None, "output": output}
    if not call.get("stream"):
        return _json(response | {"usage": usage})
    return _events(
        {"type": "response.created", "response": response | {"usage": None}},
        {"type": "response.completed", "response": response | {"usage": usage}},
    )


def _anthropic_message(call, text, tokens):
    cached = {"cache_creation_input_tokens": 1, "cache_read_input_tokens": 2}
    usage = {"input_tokens": tokens - 3, "output_tokens": OUTPUT_TOKENS, **cached}
    about = {"id": "1", "type": "message", "role": "assistant", "model": call.get("model")}
    return about | {"content": [{"type": "text", "text": text}], "stop_reason": "end_turn", "usage": usage}


def _anthropic_events(call, text, tokens):
    message = _anthropic_message(call, text, tokens)
    start = message | {"content": [], "stop_reason": None, "usage": message["usage"] | {"output_tokens": 1}}
    return [
        {"type": "message_start", "message": start},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": text}},
        {"type": "content_block_stop", "index": 0},
        {
            "type": "message_delta",
            "delta": {"stop_reason": "end_turn"},
            "usage": {"output_tokens": OUTPUT_TOKENS},
        },
        {"type": "message_stop"},
    ]


def _anthropic(call, *answer):
    if call.get("stream"):
        return _events(*_anthropic_events(call, *answer))
    return _json(_anthropic_message(call, *answer))


def _gemini_document(text, tokens):
    usage = {"promptTokenCount": tokens, "candidatesTokenCount": OUTPUT_TOKENS - 2, "thoughtsTokenCount": 2}
    return {
        "candidates": [{"content": {"role": "model", "parts": [{"text": text}]}, "finishReason": "STOP"}],
        "usageMetadata": usage | {"totalTokenCount": tokens + OUTPUT_TOKENS},
    }


def _gemini_stream(call, text, tokens):
    first = {
        "candidates": [{"content": {"parts": [{"text": ""}]}}],
        "usageMetadata": {"promptTokenCount": tokens},
    }
    return _events(first, _gemini_document(text, tokens))


def _converse_usage(tokens):
    usage = {"inputTokens": tokens, "outputTokens": OUTPUT_TOKENS, "totalTokens": tokens + OUTPUT_TOKENS}
    return {"usage": usage, "metrics": {"latencyMs": 1}}


def _converse(call, text, tokens):
    output = {"message": {"role": "assistant", "content": [{"text": text}]}}
    return _json({"output": output, "stopReason": "end_turn"} | _converse_usage(tokens))


def _converse_stream(call, text, tokens):
    return _aws_events(
        ("contentBlockDelta", {"contentBlockIndex": 0, "delta": {"text": text}}),
        ("messageStop", {"stopReason": "end_turn"}),
        ("metadata", _converse_usage(tokens)),
    )


def _invoke(call, text, tokens):
    counts = {"input": tokens, "output": OUTPUT_TOKENS}
    return _json({"generation": text}, **{f"x-amzn-bedrock-{it}-token-count": n for it, n in counts.items()})


def _invoke_stream(call, text, tokens):
    metrics = {"inputTokenCount": tokens, "outputTokenCount": OUTPUT_TOKENS}
    return aws_chunks({"generation": text}, {"generation": "", "amazon-bedrock-invocationMetrics": metrics})


def aws_chunks(*chunks):
    """The body and the headers of a stream in which Bedrock passes on a model's own events."""
    return _aws_events(
        *(("chunk", {"bytes": base64.b64encode(json.dumps(it).encode()).decode()}) for it in chunks)
    )


def _ollama(call, text, tokens):
    last = {"model": call["model"], "done": True, "prompt_eval_count": tokens, "eval_count": OUTPUT_TOKENS}
    if not call.get("stream", True):
        return _json(last | {"response": text})
    first = {"created_at": "2025-01-01T00:00:00Z", "response": text, "done": False}
    lines = (json.dumps(it) + "\n" for it in (first, last))
    return "".join(lines).encode(), {"Content-Type": "application/x-ndjson"}


_SERVICES = {
    "/chat/completions": _chat,
    "/responses": _responses,
    "/v1/messages": _anthropic,
    ":generateContent": lambda call, *answer: _json(_gemini_document(*answer)),
    ":streamGenerateContent": _gemini_stream,
    "/converse": _converse,
    "/converse-stream": _converse_stream,
    "/invoke": _invoke,
    "/invoke-with-response-stream": _invoke_stream,
    "/api/generate": _ollama,
}

# For each way of asking: its path, and what its body has besides the prompt.
WAYS = {
    "chat": ("/v1/chat/completions", {"model": "gpt-4o-mini"}),
    "chat, streamed": (
        "/v1/chat/completions",
        {"model": "gpt-4o-mini", "stream": True, "stream_options": {"include_usage": True}},
    ),
    "responses": ("/v1/responses", {"model": "gpt-4o-mini"}),
    "responses, streamed": ("/v1/responses", {"model": "gpt-4o-mini", "stream": True}),
    "anthropic": ("/v1/messages", {"model": "claude-haiku-4-5"}),
    "anthropic, streamed": ("/v1/messages", {"model": "claude-haiku-4-5", "stream": True}),
    "gemini": ("/v1beta/models/gemini-2.5-flash:generateContent", {}),
    "gemini, streamed": ("/v1beta/models/gemini-2.5-flash:streamGenerateContent?alt=sse", {}),
    "converse": ("/model/amazon.nova-lite-v1%3A0/converse", {}),
    "converse, streamed": ("/model/amazon.nova-lite-v1%3A0/converse-stream", {}),
    "invoke": ("/model/amazon.nova-lite-v1%3A0/invoke", {}),
    "invoke, streamed": ("/model/amazon.nova-lite-v1%3A0/invoke-with-response-stream", {}),
    "ollama": ("/api/generate", {"model": "tiny", "stream": False}),
    "ollama, streamed": ("/api/generate", {"model": "tiny"}),
}


def request_for(way, prompt):
    """Its path and its body."""
    path, fields = WAYS[way]
    return path, json.dumps(fields | {"messages": [{"role": "user", "content": prompt}]}).encode()

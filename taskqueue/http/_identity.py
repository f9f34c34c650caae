"""Whose limit a request may count against: its credential, its model and its endpoint."""

import hashlib
import os
import re
from contextlib import suppress
from functools import lru_cache
from weakref import WeakKeyDictionary

from ._json import as_dict, parsed
from ._reply import header_text

# Names that hold a credential, in a header or in the query. Tokens for paging and against forgery are not.
_CREDENTIAL_NAME = re.compile(
    r"(?!.*(?:idempoten|csrf|xsrf|page|next|continu|sync|client.?token|request|session|websocket|cursor))"
    r"(?:authorization|auth|appid|(?:.*[-_]|api|app|access|auth)?token|(?:.*(?:api|app|access|auth|subscription)[-_]?)?key)"
)
# Only a request for inference is asked for its model. In any other body, that field may be a car's.
INFERENCE_PATHS = (
    "/completions",
    "/embeddings",
    "/embed",
    "/rerank",
    "/v1/messages",
    "/chat",
    "/responses",
    "/api/generate",
    "/count_tokens",
    "/input_tokens",
    "/moderations",
)
_MODEL_IN_PATH = re.compile(
    r"/openai/deployments/([^/]+)/"  # Azure
    r"|/models/([^/:]+):\w+$"  # Gemini, Vertex
    r"|/model/(.+)/(?:invoke|converse)[\w-]*$"  # Bedrock
)
_ID = re.compile(r"[^/\d]*\d[^/]*")
_LONGEST_PATH = 200
_SALT = os.urandom(16)
_digests_by_maker: WeakKeyDictionary[object, bytes] = WeakKeyDictionary()


@lru_cache(maxsize=1024)
def is_credential(name: str | bytes) -> bool:
    """Whether a header or a parameter of the query has a name such as `X-Auth-Token` or `api_key`."""
    text = header_text(name)
    return len(text) < _LONGEST_PATH and _CREDENTIAL_NAME.fullmatch(text.lower()) is not None


def digest_of(credential: bytes, query: str, maker: object) -> bytes | None:
    """Tells one credential from another. The credential itself is never kept.

    `credential` is that in the headers. All that one `maker` signs counts as its first credential. So a
    signer that lasts has one digest, and so has a fixed token whose maker is made anew for each request.
    """
    for parameter in query.split("&") if query else ():
        if is_credential(parameter.partition("=")[0]):
            credential += parameter.encode(errors="replace")
    digest = hashlib.blake2s(_SALT + credential).digest() if credential else None
    if maker is not None:
        with suppress(TypeError):  # Nothing can refer to it weakly.
            digest = _digests_by_maker.setdefault(maker, digest or os.urandom(16))
    return digest


@lru_cache(maxsize=256)
def endpoint_of(path: str) -> str:
    """Paths that differ only in ids are one endpoint. Any segment with a digit is taken for an id."""
    return _ID.sub("*", path[:_LONGEST_PATH])


def model_of(path: str, body: bytes, is_for_sdk: bool) -> str | None:
    """In the body of an SDK's request that field is always a model, and it counts before the path."""
    match = _MODEL_IN_PATH.search(path[:_LONGEST_PATH])
    if match is None:
        return _model_in(body) if is_for_sdk or path.endswith(INFERENCE_PATHS) else None
    in_body = _model_in(body) if is_for_sdk else None
    return in_body or match[match.lastindex or 0]


def _model_in(body: bytes) -> str | None:
    model = as_dict(parsed(body)).get("model")
    return model if isinstance(model, str) else None

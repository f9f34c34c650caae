"""Whose limit a request may count against: its credential, its model and its endpoint."""

import hashlib
import json
import os
import re
from collections.abc import Hashable
from contextlib import suppress
from functools import lru_cache
from weakref import WeakKeyDictionary

from .._admission.parties import NOBODY, Party

CREDENTIAL_HEADERS = (
    "authorization",
    "api-key",  # Azure OpenAI
    "ocp-apim-subscription-key",  # Azure
    "private-token",  # GitLab
    "x-api-key",
    "x-goog-api-key",
    "x-shopify-access-token",
)
# Only a request for inference is asked for its model. In any other body, that field may be a car's.
INFERENCE_PATHS = ("/completions", "/embeddings", "/embed", "/rerank", "/v1/messages", "/chat", "/responses")
_MODEL_IN_PATH = re.compile(
    r"/openai/deployments/([^/]+)/"  # Azure
    r"|/models/([^/:]+):\w+$"  # Gemini, Vertex
    r"|/model/(.+)/(?:invoke|converse)[\w-]*$"  # Bedrock
)
_ID = re.compile(r"[^/\d]*\d[^/]*")
_LONGEST_PATH = 200
_SALT = os.urandom(16)
_digests_by_maker: WeakKeyDictionary[object, bytes] = WeakKeyDictionary()


def party_of(credential: bytes, maker: object, model: str | None) -> Party:
    """The credential itself is never kept.

    All that one `maker` signs counts as its first credential. So a signer that lasts has one party, and so
    has a fixed token whose maker is made anew for each request.
    """
    digest = hashlib.blake2s(_SALT + credential).digest() if credential else None
    if maker is not None:
        with suppress(TypeError):  # Nothing can refer to it weakly.
            digest = _digests_by_maker.setdefault(maker, digest or os.urandom(16))
    return NOBODY if digest is None and model is None else Party(digest, model)


@lru_cache(maxsize=256)
def endpoint_of(path: str) -> str:
    """Paths that differ only in ids are one endpoint. Any segment with a digit is taken for an id."""
    return _ID.sub("*", path[:_LONGEST_PATH])


def model_of(path: str, body: bytes) -> str | None:
    if match := _MODEL_IN_PATH.search(path[:_LONGEST_PATH]):
        return match[match.lastindex or 0]
    return model_in(body) if path.endswith(INFERENCE_PATHS) else None


def model_in(body: bytes) -> str | None:
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        if isinstance(model := json.loads(body)["model"], str):
            return model
    return None


def key_of(host: str | None, model: str | None) -> Hashable:
    return host if model is None else (host, model)

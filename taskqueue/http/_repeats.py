"""Which POSTs only ask a model, and so are safe to send again."""

import re

from ._clients.exchange import Exchange
from ._identity import INFERENCE_PATHS
from ._json import as_dict, dicts_in, parsed

# These paths say by themselves that a model is asked. The others do so only with a `model` in the body.
_OF_A_MODEL = re.compile(
    r":(?:(?:stream)?(?:GenerateContent|RawPredict)|predict|(?:batch)?EmbedContents?|countTokens)$"  # Google
    r"|/model/.+/(?:invoke|converse|count-tokens)[\w-]*$"  # Bedrock
    r"|/v1/moderations$",
    re.IGNORECASE,
)
# An SDK's calls of these cost tokens, but are neither repeated nor kept. A reply may be only a link that
# expires, and a response that names no model runs a stored prompt, which may have tools.
_ONLY_COUNTED = (
    *("/images/generations", "/images/edits", "/audio/transcriptions", "/audio/translations"),
    "/v1/responses",
)
# With any of these in a call, the server keeps something or acts on the world.
_SIDE_EFFECTS = ("background", "container", "conversation", "conversation_id", "mcp_servers")
_MAY_HAVE_SIDE_EFFECTS = re.compile(rb'"(?:background|container|conversation|mcp_servers|tools)')
_TOOLS_THAT_THE_CALLER_RUNS = ("function", "custom")


def is_for_model(exchange: Exchange, model: str | None) -> bool:
    path = exchange.path
    if model is not None and path.endswith(INFERENCE_PATHS):
        return True
    return (exchange.is_for_sdk and path.endswith(_ONLY_COUNTED)) or _OF_A_MODEL.search(path) is not None


def only_asks(exchange: Exchange, model: str | None) -> bool:
    """Whether a call for a model changes nothing at its server."""
    if model is None or not exchange.path.endswith(INFERENCE_PATHS):
        return not exchange.path.endswith(_ONLY_COUNTED)
    if not _MAY_HAVE_SIDE_EFFECTS.search(exchange.body()):
        return bool(exchange.body())
    call = as_dict(parsed(exchange.body()))
    tools = dicts_in(call.get("tools")) if exchange.path.endswith("/responses") else []
    has_own_tools = all(tool.get("type") in _TOOLS_THAT_THE_CALLER_RUNS for tool in tools)
    return bool(call) and has_own_tools and not any(map(call.get, _SIDE_EFFECTS))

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
# With any of these in a call, the server keeps something or acts on the world.
_SIDE_EFFECTS = ("background", "container", "conversation", "conversation_id", "mcp_servers")
_MAY_HAVE_SIDE_EFFECTS = re.compile(rb'"(?:background|container|conversation|mcp_servers|tools)')
_TOOLS_THAT_THE_CALLER_RUNS = ("function", "custom")


def is_for_model(path: str, model: str | None) -> bool:
    return (model is not None and path.endswith(INFERENCE_PATHS)) or _OF_A_MODEL.search(path) is not None


def only_asks(exchange: Exchange) -> bool:
    """Whether a call for a model changes nothing at its server."""
    if not exchange.path.endswith(INFERENCE_PATHS):
        return True
    if not _MAY_HAVE_SIDE_EFFECTS.search(exchange.body()):
        return bool(exchange.body())
    call = as_dict(parsed(exchange.body()))
    tools = dicts_in(call.get("tools")) if exchange.path.endswith("/responses") else []
    has_own_tools = all(tool.get("type") in _TOOLS_THAT_THE_CALLER_RUNS for tool in tools)
    return bool(call) and has_own_tools and not any(map(call.get, _SIDE_EFFECTS))

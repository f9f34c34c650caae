"""openai and anthropic. They send through httpx, and this tells of the call that a request is part of."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from types import ModuleType
from typing import Any

from ..._values.errors import GaveUp
from .._foreign import package_of
from .._given_up import as_client_error
from .._sdk import CALL, OUR_ERRORS, Call
from .wrapping import require_fields, set_meanwhile, wrap_in_context

_PROVIDERS = ("_azure_ad_token_provider", "_api_key_provider")
_NO_DETAILS = dict.fromkeys(("body", "code", "param", "type"))


def wrap(module: ModuleType) -> None:
    require_fields(module.SyncAPIClient, "_prepare_request")
    calling = partial(_calling, package_of(module.__name__))
    wrap_in_context(module.SyncAPIClient, "request", calling, is_async=False)
    wrap_in_context(module.AsyncAPIClient, "request", calling, is_async=True)


@contextmanager
def _calling(
    package: str, client: Any, cast_to: Any, options: Any, *args: Any, **more: Any
) -> Iterator[None]:
    """The context of one call. After its `package`, it takes the arguments of a client's `request`."""
    call = Call(is_under_way=True, admin_key=getattr(client, "admin_api_key", None))
    if not _has_own_authorization(client, options):
        providers = (getattr(client, name, None) for name in _PROVIDERS)
        call.provider = next(filter(None, providers), None)
        call.prepare = client._prepare_request
    try:
        with set_meanwhile(CALL, call):
            yield
    except Exception as error:
        # Some versions take any error for a broken connection, and so would hide the queue's own.
        is_wrapped = type(error).__name__ in ("APIConnectionError", "APITimeoutError")
        ours = error.__cause__ if is_wrapped else error
        if isinstance(ours, GaveUp):
            fields = {"message": str(ours), "request": call.request, **_NO_DETAILS}
            raise as_client_error(ours, sys.modules[package].APIConnectionError, fields) from ours.__cause__
        if is_wrapped and isinstance(ours, OUR_ERRORS):
            raise ours from ours.__cause__
        raise
    finally:
        call.is_under_way = False
        call.final_error = ours = None  # The traceback of either has this frame.


def _has_own_authorization(client: Any, options: Any) -> bool:
    names = [*(options.headers or ()), *client._custom_headers]
    return "authorization" in map(str.lower, names)

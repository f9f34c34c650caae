"""openai and anthropic. They send through httpx, and this tells of the call that a request is part of."""

import sys
from functools import partial
from types import ModuleType
from typing import Any

from ..._values.errors import GaveUp
from .._foreign import package_of
from .._given_up import as_client_error
from .._sdk import CALL, OUR_ERRORS, Call
from .wrapping import require_fields, wrap_in_context

_PROVIDERS = ("_azure_ad_token_provider", "_api_key_provider")
_NO_DETAILS = dict.fromkeys(("body", "code", "param", "type"))


def wrap(module: ModuleType) -> None:
    require_fields(module.SyncAPIClient, "_prepare_request")
    calling = partial(_Calling, package_of(module.__name__))
    wrap_in_context(module.SyncAPIClient, "request", calling, is_async=False)
    wrap_in_context(module.AsyncAPIClient, "request", calling, is_async=True)


class _Calling:
    """The context of one call. After its `package`, it takes the arguments of a client's `request`."""

    def __init__(
        self, package: str, client: Any, cast_to: Any, options: Any, *args: Any, **more: Any
    ) -> None:
        self._package = package
        self._call = Call(is_under_way=True, admin_key=getattr(client, "admin_api_key", None))
        if not _has_own_authorization(client, options):
            providers = (getattr(client, name, None) for name in _PROVIDERS)
            self._call.provider = next(filter(None, providers), None)
            self._call.prepare = client._prepare_request

    def __enter__(self) -> None:
        self._before = CALL.get()
        CALL.set(self._call)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """Some versions take any error for a broken connection, and so would hide the queue's own."""
        CALL.set(self._before)  # `reset` raises if the garbage collector is closing a coroutine.
        self._call.is_under_way = False
        self._call.final_error = None
        if error is None:
            return
        is_wrapped = type(error).__name__ in ("APIConnectionError", "APITimeoutError")
        ours = error.__cause__ if is_wrapped else error
        if isinstance(ours, GaveUp):
            sdk = sys.modules[self._package]
            fields = {"message": str(ours), "request": self._call.request, **_NO_DETAILS}
            raise as_client_error(ours, sdk.APIConnectionError, fields) from ours.__cause__
        if is_wrapped and isinstance(ours, OUR_ERRORS):
            raise ours from ours.__cause__


def _has_own_authorization(client: Any, options: Any) -> bool:
    names = [*(options.headers or ()), *client._custom_headers]
    return "authorization" in map(str.lower, names)

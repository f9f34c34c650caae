"""openai and anthropic. They send through httpx, and this tells of the call that a request is part of."""

from types import ModuleType
from typing import Any

from .._sdk import CALL, OUR_ERRORS, Call
from .wrapping import require_fields, wrap_method

_PROVIDERS = ("_azure_ad_token_provider", "_api_key_provider")


def wrap(module: ModuleType) -> None:
    require_fields(module.SyncAPIClient, "_prepare_request")
    wrap_method(module.SyncAPIClient, "request", _as_a_call)
    wrap_method(module.AsyncAPIClient, "request", _as_a_call_async)


def _as_a_call(request: Any) -> Any:
    def wrapper(client: Any, cast_to: Any, options: Any, *args: Any, **kwargs: Any) -> Any:
        with _Calling(client, options):
            return request(client, cast_to, options, *args, **kwargs)

    return wrapper


def _as_a_call_async(request: Any) -> Any:
    async def wrapper(client: Any, cast_to: Any, options: Any, *args: Any, **kwargs: Any) -> Any:
        with _Calling(client, options):
            return await request(client, cast_to, options, *args, **kwargs)

    return wrapper


class _Calling:
    def __init__(self, client: Any, options: Any) -> None:
        self._call = Call(options.get_max_retries(client.max_retries), is_under_way=True)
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
        if type(error).__name__ in ("APIConnectionError", "APITimeoutError"):
            assert error is not None
            if isinstance(ours := error.__cause__, OUR_ERRORS):
                raise ours from ours.__cause__


def _has_own_authorization(client: Any, options: Any) -> bool:
    names = [*(options.headers or ()), *client._custom_headers]
    return "authorization" in map(str.lower, names)

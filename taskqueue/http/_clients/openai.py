"""openai and anthropic. They send through httpx, and this tells of the call that a request is part of."""

from functools import partial
from types import ModuleType
from typing import Any

from .._sdk import CALL, OUR_ERRORS, Call
from .wrapping import wrap_method

_PROVIDERS = ("_azure_ad_token_provider", "_api_key_provider")


def wrap(module: ModuleType) -> None:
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
        provider = next(filter(None, map(partial(getattr, client), _PROVIDERS, (None, None))), None)
        if provider is not None and _has_own_authorization(client, options):
            provider = None
        self._call = Call(options.get_max_retries(client.max_retries), provider)

    def __enter__(self) -> None:
        self._token = CALL.set(self._call)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """Some versions take any error for a broken connection, and so would hide the queue's own."""
        CALL.reset(self._token)
        self._call.final_error = None
        if type(error).__name__ in ("APIConnectionError", "APITimeoutError"):
            assert error is not None
            if isinstance(ours := error.__cause__, OUR_ERRORS):
                raise ours from ours.__cause__


def _has_own_authorization(client: Any, options: Any) -> bool:
    names = [*(options.headers or ()), *client._custom_headers]
    return "authorization" in map(str.lower, names)

"""botocore and aiobotocore. They send through urllib3 and aiohttp, and this tells those how to sign."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from types import ModuleType
from typing import Any

from botocore.exceptions import BotoCoreError, EndpointConnectionError

from ..._values.errors import BudgetSpent, GaveUp
from .._given_up import as_client_error
from .._repeats import BOTOCORES_HEADER
from .signing import NOTE, Note, Signed
from .wrapping import wrap_in_context, wrap_method

_RECIPE = "_taskqueue_recipe"


def wrap(module: ModuleType) -> None:
    is_async = hasattr(module, "AioEndpoint")
    endpoint = module.AioEndpoint if is_async else module.Endpoint
    wrap_method(endpoint, "create_request", _keeping_recipe_async if is_async else _keeping_recipe)
    wrap_in_context(endpoint, "_send", _noted, is_async=is_async)
    wrap_in_context(endpoint, "_send_request", _as_connection_error, is_async=is_async)


def _keeping_recipe(create: Any) -> Any:
    def wrapper(endpoint: Any, params: Any, operation_model: Any = None) -> Any:
        request = create(endpoint, params, operation_model)
        setattr(request, _RECIPE, partial(create, endpoint, params, operation_model))
        return request

    return wrapper


def _keeping_recipe_async(create: Any) -> Any:
    async def wrapper(endpoint: Any, params: Any, operation_model: Any = None) -> Any:
        request = await create(endpoint, params, operation_model)
        setattr(request, _RECIPE, partial(create, endpoint, params, operation_model))
        return request

    return wrapper


@contextmanager
def _noted(endpoint: Any, request: Any) -> Iterator[None]:
    before = NOTE.get()
    NOTE.set(_note_of(endpoint, request))
    try:
        yield
    except BotoCoreError as error:
        # botocore would retry its own error, so until its retries are behind, this is a plain `GaveUp`.
        if isinstance(cause := error.kwargs.get("error"), GaveUp):
            kind = BudgetSpent if isinstance(cause, BudgetSpent) else GaveUp
            raise kind(str(cause), cause.value) from cause.__cause__
        raise
    finally:
        NOTE.set(before)  # `reset` raises if the garbage collector is closing a coroutine.


@contextmanager
def _as_connection_error(endpoint: Any, *args: Any, **options: Any) -> Iterator[None]:
    try:
        yield
    except GaveUp as error:
        fields = {"kwargs": {"endpoint_url": endpoint.host}}
        raise as_client_error(error, EndpointConnectionError, fields) from error.__cause__


def _note_of(endpoint: Any, request: Any) -> Note:
    return Note(
        is_for=partial(_is_for, request),
        request=lambda: request,
        maker=endpoint,
        sign=partial(_sign, request) if hasattr(request, _RECIPE) else None,
        rewind=request.reset_stream,
        is_streamed=request.stream_output,
    )


def _is_for(request: Any, headers: Any) -> bool:
    """Fetching credentials is a request too, and is made while this note stands."""
    ours = request.headers.get(BOTOCORES_HEADER)
    return ours is not None and _text(headers.get(BOTOCORES_HEADER)) == _text(ours)


def _sign(request: Any) -> Any:
    fresh = getattr(request, _RECIPE)()
    return _signed_later(request, fresh) if inspect.isawaitable(fresh) else _signed(request, fresh)


async def _signed_later(request: Any, fresh: Any) -> Signed:
    return _signed(request, await fresh)


def _signed(request: Any, fresh: Any) -> Signed:
    """A handler of `before-send` may have added headers, and those stay."""
    headers = request.headers.copy()
    headers.update(fresh.headers)
    return Signed(fresh.url, {name: _text(value) for name, value in headers.items()})


def _text(value: Any) -> Any:
    return value.decode() if isinstance(value, bytes) else value

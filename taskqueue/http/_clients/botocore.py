"""botocore and aiobotocore. They send through urllib3 and aiohttp, and this tells those how to sign."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from types import ModuleType
from typing import Any

from botocore.exceptions import BotoCoreError, EndpointConnectionError

from ..._values.errors import BudgetSpent, GaveUp
from .._given_up import as_client_error
from .._repeats import BOTOCORES_HEADER
from .signing import NOTE, Note, Signed, resolved
from .wrapping import set_meanwhile, wrap_in_context

# During a call: a function that makes its request afresh, and so signs that.
_CREATE: ContextVar[Callable[[], Any] | None] = ContextVar("taskqueue.create_request", default=None)


def wrap(module: ModuleType) -> None:
    is_async = hasattr(module, "AioEndpoint")
    endpoint = module.AioEndpoint if is_async else module.Endpoint
    wrap_in_context(endpoint, "_send_request", _calling, is_async=is_async)
    wrap_in_context(endpoint, "_send", _sending, is_async=is_async)


@contextmanager
def _calling(endpoint: Any, request_dict: Any, operation_model: Any) -> Iterator[None]:
    """The context of one call, with all of botocore's own retries."""
    try:
        with set_meanwhile(_CREATE, partial(endpoint.create_request, request_dict, operation_model)):
            yield
    except GaveUp as error:
        fields = {"kwargs": {"endpoint_url": endpoint.host}}
        raise as_client_error(error, EndpointConnectionError, fields) from error.__cause__


@contextmanager
def _sending(endpoint: Any, request: Any) -> Iterator[None]:
    create = _CREATE.get()
    note = Note(
        is_for=partial(_is_for, request),
        request=lambda: request,
        maker=endpoint,
        sign=None if create is None else partial(_sign, request, create),
        rewind=partial(_rewind, request),
        is_streamed=request.stream_output,
    )
    try:
        with set_meanwhile(NOTE, note):
            yield
    except BotoCoreError as error:
        # botocore would retry its own error, so until its retries are behind, this is a plain `GaveUp`.
        if isinstance(cause := error.kwargs.get("error"), GaveUp):
            kind = BudgetSpent if isinstance(cause, BudgetSpent) else GaveUp
            raise kind(str(cause), cause.value) from cause.__cause__
        raise


def _is_for(request: Any, headers: Any) -> bool:
    """Fetching credentials is a request too, and is made while this note stands."""
    ours = request.headers.get(BOTOCORES_HEADER)
    return ours is not None and _text(headers.get(BOTOCORES_HEADER)) == _text(ours)


async def _sign(request: Any, create: Callable[[], Any]) -> Signed:
    """A handler of `before-send` may have added headers, and those stay."""
    fresh = await resolved(create())
    headers = request.headers.copy()
    headers.update(fresh.headers)
    return Signed(fresh.url, {name: _text(value) for name, value in headers.items()})


def _rewind(request: Any) -> bool:
    with suppress(Exception):
        request.reset_stream()
        return True
    return False


def _text(value: Any) -> Any:
    return value.decode() if isinstance(value, bytes) else value

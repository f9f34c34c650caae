"""botocore and aiobotocore. They send through urllib3 and aiohttp, and this tells those how to sign.

It also keeps botocore from retrying what the queue has retried already.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from types import ModuleType
from typing import Any

from botocore.exceptions import BotoCoreError, EndpointConnectionError

from ..._values.errors import GaveUp
from .._given_up import as_client_error
from .._sdk import Call
from .signing import NOTE, Note, Signed, resolved
from .wrapping import set_meanwhile, wrap_in_context, wrap_method

_CALL_HEADER = "amz-sdk-invocation-id"


class _Call(Call):
    """`create` makes its request afresh, and so signs that."""

    is_final = False

    def __init__(self, create: Callable[[], Any]) -> None:
        super().__init__()
        self.create = create

    def forbid_second_try(self, result: Any) -> None:
        self.is_final = True


_CALL: ContextVar[_Call | None] = ContextVar("taskqueue.botocore_call", default=None)


def wrap(module: ModuleType) -> None:
    is_async = hasattr(module, "AioEndpoint")
    endpoint = module.AioEndpoint if is_async else module.Endpoint
    wrap_in_context(endpoint, "_send_request", _calling, is_async=is_async)
    wrap_in_context(endpoint, "_send", _sending, is_async=is_async)
    wrap_method(endpoint, "_needs_retry", _unless_final_async if is_async else _unless_final)


@contextmanager
def _calling(endpoint: Any, request_dict: Any, operation_model: Any) -> Iterator[None]:
    """The context of one call, with all of botocore's own retries."""
    try:
        with set_meanwhile(_CALL, _Call(partial(endpoint.create_request, request_dict, operation_model))):
            yield
    except BotoCoreError as error:
        if isinstance(cause := error.kwargs.get("error"), GaveUp):
            fields = {"kwargs": {"endpoint_url": endpoint.host}}
            raise as_client_error(cause, EndpointConnectionError, fields) from cause.__cause__
        raise


def _sending(endpoint: Any, request: Any) -> AbstractContextManager[None]:
    call = _CALL.get()
    note = Note(
        is_for=partial(_is_for, request),
        request=lambda: request,
        maker=endpoint,
        sign=None if call is None else partial(_sign, request, call.create),
        rewind=partial(_rewind, request),
        is_streamed=request.stream_output,
        call=call,
    )
    return set_meanwhile(NOTE, note)


def _unless_final(needs_retry: Any, /, *args: Any, **options: Any) -> Any:
    return not _is_final() and needs_retry(*args, **options)


async def _unless_final_async(needs_retry: Any, /, *args: Any, **options: Any) -> Any:
    return not _is_final() and await needs_retry(*args, **options)


def _is_final() -> bool:
    """A call that began before botocore was wrapped is not known."""
    return getattr(_CALL.get(), "is_final", False)


def _is_for(request: Any, headers: Any) -> bool:
    """Fetching credentials is a request too, and is made while this note stands."""
    ours = request.headers.get(_CALL_HEADER)
    return ours is not None and _text(headers.get(_CALL_HEADER)) == _text(ours)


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

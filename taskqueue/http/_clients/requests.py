"""requests. It sends through urllib3, and this tells that how to sign.

An attached session may have adapters of any kind, so there the queue steps in around the adapter.
"""

import time
import weakref
from collections.abc import Callable
from functools import partial
from types import MethodType, ModuleType
from typing import Any, NamedTuple

import requests
import urllib3

from ..._values.errors import GaveUp
from .._body import Body, Source
from .._foreign import host_of, lineage
from .._given_up import make_client_error
from .._wanted import CLIENTS_FIELD, carrier_for, may_be_wanted
from .plain import BlockingExchange
from .signing import NOTE, Note, Signed
from .urllib3 import SESSION, decoded, elapsed_of, note_elapsed, raw_from, tap
from .wrapping import is_streamed_by_caller, set_meanwhile, wrap_method


class _Signing(NamedTuple):
    auth: Any
    before: Signed
    after: Signed


_signings: weakref.WeakKeyDictionary[Any, _Signing] = weakref.WeakKeyDictionary()


def wrap(module: ModuleType) -> None:
    wrap_method(module.PreparedRequest, "prepare_auth", _keeping_auth)
    wrap_method(module.adapters.HTTPAdapter, "request_url", _with_note)
    wrap_method(module.sessions, "dispatch_hook", _with_true_elapsed)
    wrap_method(module.ConnectionError, "__init__", _keeping_gave_up)


def _with_true_elapsed(dispatch_hook: Any, /, key: str, hooks: Any, hook_data: Any, **options: Any) -> Any:
    """A session has just timed its adapter, and so the waits in the queue and a body that was read ahead."""
    if (elapsed := elapsed_of(getattr(hook_data, "raw", None))) is not None:
        hook_data.elapsed = elapsed
    return dispatch_hook(key, hooks, hook_data, **options)


def _keeping_gave_up(initialize: Any, /, error: Any, *args: Any, **options: Any) -> None:
    """An adapter wraps the errors of urllib3 in one of its own, which must still be a `GaveUp`."""
    initialize(error, *args, **options)
    if args and isinstance(args[0], GaveUp):
        make_client_error(error, args[0])


def _has_hooks(request: Any) -> bool:
    """A hook for responses runs before the body is read, and may decide against reading it."""
    return bool(request.hooks.get("response"))


# Signing


def _keeping_auth(prepare_auth: Any, /, request: Any, auth: Any, *args: Any, **kwargs: Any) -> None:
    if not callable(auth) or isinstance(auth, requests.auth.HTTPBasicAuth):
        prepare_auth(request, auth, *args, **kwargs)
        return
    before = Signed(request.url, request.headers.copy())
    body = request.body
    prepare_auth(request, auth, *args, **kwargs)
    if request.body is body:  # The body stays the same, so a signature inside it cannot be renewed.
        _signings[request] = _Signing(auth, before, Signed(request.url, request.headers.copy()))


def _with_note(request_url: Any, adapter: Any, request: Any, proxies: Any) -> Any:
    session = SESSION.get()
    if may_be_wanted(session) and carrier_for(host_of(request.url), session) is not None:
        reference = weakref.ref(request)
        signing = _signings.get(request)
        sign = signing and (lambda: _sign(reference()))
        is_for = partial(_is_for, reference)
        is_streamed = is_streamed_by_caller() or _has_hooks(request)
        NOTE.set(Note(is_for, reference, signing and signing.auth, sign, None, is_streamed))
    return request_url(adapter, request, proxies)


def _is_for(reference: Callable[[], Any], headers: Any) -> bool:
    """urllib3 adds a proxy's headers to a copy."""
    request = reference()
    if request is None or type(headers) is not type(request.headers):
        return False
    return headers is request.headers or request.headers.items() <= headers.items()


def _sign(request: Any) -> Signed:
    """Undo what its `auth` did, unless the caller has changed that since, and have it done again."""
    auth, before, after = _signings[request]
    fresh = request.copy()
    fresh.hooks = requests.hooks.default_hooks()
    callers = {name: value for name, value in request.headers.items() if after.headers.get(name) != value}
    fresh.headers = requests.structures.CaseInsensitiveDict({**before.headers, **callers})
    fresh.url = before.url if request.url == after.url else request.url
    fresh = auth(fresh)
    fresh.headers.update(callers)
    for removed in after.headers:
        if removed not in request.headers:
            fresh.headers.pop(removed, None)
    return Signed(fresh.url, fresh.headers)


# An attached session


def attach(session: Any) -> None:
    _replace_method(session, "send", _send)
    _replace_method(session, "get_adapter", _get_adapter)


def _replace_method(session: Any, name: str, function: Callable[..., Any]) -> None:
    """The function is given what the session itself had under that name, if anything."""
    own = vars(session).get(name)
    if getattr(own, "func", None) is not function:
        setattr(session, name, MethodType(partial(function, own), session))


def _send(own: Any, session: Any, *args: Any, **options: Any) -> Any:
    # requests-mock undoes this at each request that it answers.
    _replace_method(session, "get_adapter", _get_adapter)
    return own(*args, **options) if own else type(session).send(session, *args, **options)


def _get_adapter(own: Any, session: Any, url: str) -> "_Adapter":
    # A mock may replace the class's method at any time.
    adapter = own(url) if own else type(session).get_adapter(session, url)
    return adapter if type(adapter) is _Adapter else _Adapter(adapter, session)


class _Adapter:
    """Stands for one of the session's adapters in all but `send`."""

    def __init__(self, adapter: Any, session: Any) -> None:
        vars(self).update(_adapter=adapter, _session=session)

    def send(self, request: Any, stream: bool = False, *args: Any, **kwargs: Any) -> Any:
        def send_once(request: Any) -> Any:
            if args:
                return self._adapter.send(request, stream, *args, **kwargs)
            return self._adapter.send(request, stream=stream, **kwargs)

        if _sends_more_or_less(self._adapter):
            with set_meanwhile(SESSION, self._session):
                response = send_once(request)
        else:
            with set_meanwhile(SESSION, None):
                response = getattr(self._session, CLIENTS_FIELD).send(_Exchange(send_once, request, stream))
        if getattr(response, "connection", None) is self._adapter:
            response.connection = self  # Digest auth sends its second request through this.
        return response

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._adapter)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_adapter"), name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._adapter, name, value)


def _sends_more_or_less(adapter: Any) -> bool:
    """With retries or a cache of its own, only urllib3 sees what really goes on the wire."""
    has_retries = getattr(getattr(adapter, "max_retries", None), "total", 0) != 0
    return has_retries or any(name.startswith(("hishel.", "cachecontrol.")) for name in lineage(adapter))


class _Exchange(BlockingExchange):
    library = "requests"

    def __init__(self, send_once: Callable[[Any], Any], request: Any, is_streamed: bool) -> None:
        super().__init__(request, request.path_url, request.body)
        self._send_once = send_once
        self.is_streamed = is_streamed or _has_hooks(request)
        self._signing = _signings.get(request)
        self.maker = self._signing and self._signing.auth
        self._signed = request

    async def renew(self, is_retry: bool) -> None:
        if self._signing is not None:
            self._signed = self.request.copy()
            self._signed.url, self._signed.headers = _sign(self.request)

    async def send(self) -> Any:
        request = self._signed
        if self.more_headers:
            request = request.copy()
            request.headers.update(self.more_headers)
        started = time.perf_counter()
        response = self._send_once(request)
        note_elapsed(response.raw, started)
        return response

    def tap(self, response: Any, body_of: Callable[[Source], Body]) -> Body | None:
        if not isinstance(response.raw, urllib3.HTTPResponse):
            return None
        return tap(response.raw, body_of, partial(_hang_up, weakref.ref(response.raw)))

    async def load(self, response: Any, body: Body) -> None:
        _ = response.content

    def holding(self, response: Any, start: bytes) -> Any:
        if response._content is not False:
            return response
        copy = requests.Response()
        vars(copy).update(vars(response), _content=decoded(start, response.headers), _content_consumed=True)
        return copy

    def content_of(self, response: Any) -> bytes:
        return bytes(response.content or b"")

    def decoded(self, body: bytes, encoding: str) -> bytes:
        return decoded(body, {"content-encoding": encoding}, most=None)

    def response_from(self, headers: dict[str, str], body: bytes) -> Any:
        raw = raw_from(headers, body, preload_content=False)
        return requests.adapters.HTTPAdapter().build_response(self.request, raw)

    async def discard(self, response: Any) -> None:
        if response.raw is not None:
            response.close()

    def connection_error(self) -> tuple[type[Exception], dict[str, Any]]:
        return requests.ConnectionError, {"request": self.request, "response": None}


def _hang_up(raw_reference: Callable[[], Any]) -> None:
    """The pool gets its connection back, as the request for the rest of the body may be waiting for one."""
    raw = raw_reference()
    if raw is not None and raw.connection is not None:
        raw.connection.close()
        raw.release_conn()

"""requests. It sends through urllib3, and this tells that how to sign.

An attached session may have adapters of any kind, so there the queue steps in around the adapter.
"""

import weakref
from collections.abc import Callable
from functools import partial
from types import MethodType, ModuleType
from typing import Any, NamedTuple

import requests
import urllib3

from .._foreign import host_of, lineage
from .._wanted import carrier_for, may_be_wanted
from .exchange import Release
from .plain import BlockingExchange, release_after
from .signing import NOTE, Note, Signed
from .urllib3 import SESSION, read_ahead
from .wrapping import is_streamed_by_caller, wrap_method


class _Signing(NamedTuple):
    auth: Any
    before: Signed
    after: Signed


_signings: weakref.WeakKeyDictionary[Any, _Signing] = weakref.WeakKeyDictionary()


def wrap(module: ModuleType) -> None:
    wrap_method(module.PreparedRequest, "prepare_auth", _keeping_auth)
    wrap_method(module.adapters.HTTPAdapter, "request_url", _with_note)


# Signing


def _keeping_auth(prepare_auth: Any) -> Any:
    def wrapper(request: Any, auth: Any, *args: Any, **kwargs: Any) -> None:
        if not callable(auth) or isinstance(auth, requests.auth.HTTPBasicAuth):
            prepare_auth(request, auth, *args, **kwargs)
            return
        before = Signed(request.url, request.headers.copy())
        body = request.body
        prepare_auth(request, auth, *args, **kwargs)
        if request.body is body:  # The body stays the same, so a signature inside it cannot be renewed.
            _signings[request] = _Signing(auth, before, Signed(request.url, request.headers.copy()))

    return wrapper


def _with_note(request_url: Any) -> Any:
    def wrapper(adapter: Any, request: Any, proxies: Any) -> Any:
        session = SESSION.get()
        if may_be_wanted(session) and carrier_for(host_of(request.url), session) is not None:
            reference = weakref.ref(request)
            signing = _signings.get(request)
            sign = signing and (lambda: _sign(reference()))
            is_for = partial(_is_for, reference)
            NOTE.set(Note(is_for, reference, signing and signing.auth, sign, None, is_streamed_by_caller()))
        return request_url(adapter, request, proxies)

    return wrapper


def _is_for(reference: Callable[[], Any], headers: Any) -> bool:
    """urllib3 adds a proxy's headers to a copy."""
    request = reference()
    if request is None or headers is request.headers:
        return request is not None
    return type(headers) is type(request.headers) and request.headers.items() <= headers.items()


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
    own = vars(session).get("send")
    if getattr(own, "func", None) is not _send:
        session.send = MethodType(partial(_send, own), session)
    _stand_in_for_adapters(session)


def _send(own: Any, session: Any, *args: Any, **options: Any) -> Any:
    _stand_in_for_adapters(session)  # requests-mock undoes that at each request that it answers.
    return own(*args, **options) if own else type(session).send(session, *args, **options)


def _stand_in_for_adapters(session: Any) -> None:
    own = vars(session).get("get_adapter")
    if getattr(own, "func", None) is not _get_adapter:
        session.get_adapter = MethodType(partial(_get_adapter, own), session)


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

        carrier = carrier_for(None, self._session)
        assert carrier is not None
        is_left_to_urllib3 = _sends_more_or_less(self._adapter)
        token = SESSION.set(self._session if is_left_to_urllib3 else None)
        try:
            if is_left_to_urllib3:
                response = send_once(request)
            else:
                response = carrier.send_blocking(_Exchange(send_once, request, stream))
        finally:
            SESSION.reset(token)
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
        self._is_streamed = is_streamed
        self._signing = _signings.get(request)
        self.maker = self._signing and self._signing.auth
        self._signed = request
        self._raw: Any = None  # The response that has the connection.

    async def renew(self) -> None:
        if self._signing is not None:
            self._signed = self.request.copy()
            self._signed.url, self._signed.headers = _sign(self.request)

    async def send(self) -> Any:
        response = self._send_once(self._signed)
        self._raw = response.raw
        if not self._is_streamed and response.status_code < 300:
            self.is_reading_body = True
            _ = response.content
        return response

    async def peek(self, response: Any) -> Any:
        if response._content is not False or not isinstance(response.raw, urllib3.HTTPResponse):
            return response
        response.raw, start = read_ahead(response.raw)
        copy = requests.Response()
        vars(copy).update(vars(response), _content=start, _content_consumed=True)
        return copy

    async def discard(self, response: Any) -> None:
        if response.raw is not None:
            response.close()

    def is_open(self, response: Any) -> bool:
        return getattr(self._raw, "connection", None) is not None

    def hand_over(self, response: Any, release: Release) -> None:
        release_after(self._raw, ("release_conn", "close"), release)
        self._raw = None

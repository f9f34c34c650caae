"""The server as the user named it, and errors from it that never show a password."""

import json
import re
from collections.abc import Callable
from functools import cache, partial
from importlib.resources import files
from typing import Any, TypeVar, get_args
from urllib.parse import urlsplit

from redis import Redis, exceptions
from redis.backoff import NoBackoff
from redis.retry import Retry
from redis.sentinel import SentinelConnectionPool

from .._shared.store import TIMEOUT, Script, SharedRateError, Store, Unreachable, text

T = TypeVar("T")

_LOOK_UP_EVERY = 0.25  # While it listens, to see whether it should stop.
# What a server says while it is busy, starting, full or failing over. redis-py strips the code from some.
_TEMPORARY = re.compile(
    r"BUSY|busy running|LOADING|MASTERDOWN|MASTER is down|MISCONF|NOREPLICAS|No matching script"
    r"|read only|maxmemory|max number of clients|CLUSTERDOWN|cluster is down|not served|TRYAGAIN|rehashing"
)
_ACROSS_SLOTS = re.compile(r"CROSSSLOT|same slot")


@cache
def _lua(script: Script) -> str:
    return files(__package__).joinpath(f"{script}.lua").read_text(encoding="utf-8")


def store_on(given: object) -> Store:
    if not isinstance(given, str | Redis):
        kind = f"{type(given).__module__}.{type(given).__name__}"
        raise TypeError(f"redis must be a URL or a redis.Redis (not an asyncio or cluster one), not a {kind}")
    pool = _client_for(given).connection_pool
    settings = pool.connection_kwargs
    passwords = [settings.get("password")]
    if isinstance(pool, SentinelConnectionPool):
        if not pool.is_master:
            raise ValueError("redis must be able to write: use sentinel.master_for(), not slave_for()")
        place = f"sentinel:{pool.service_name}"
        passwords.append(pool.sentinel_manager.sentinel_kwargs.get("password"))
    else:
        place = settings.get("path") or f"{settings.get('host', 'localhost')}:{settings.get('port', 6379)}"
    address = f"{place}/{settings.get('db', 0)}"
    title = f"Redis at {address}"
    connect = partial(_Connection, given, title, passwords)
    # The user's own client may wait and retry for a long time.
    return Store("redis", address, title, connect, may_stay_silent=isinstance(given, Redis))


class _Connection:
    def __init__(self, given: str | Redis, title: str, passwords: list[object]) -> None:
        self._client = _client_for(given)
        self._owns_client = self._client is not given
        self._title = title
        self._passwords = passwords
        self._scripts = {script: self._client.register_script(_lua(script)) for script in get_args(Script)}

    def run(self, script: Script, keys: list[str], ask: dict[str, Any]) -> Any:
        return self._attempt(partial(self._call, self._scripts[script], keys, json.dumps(ask)))

    def listen(self, bell: str, hear: Callable[[str], None], goes_on: Callable[[], bool]) -> None:
        self._attempt(partial(self._subscribe, bell, hear, goes_on))

    def close(self) -> None:
        if self._owns_client:
            self._client.connection_pool.disconnect()

    def _attempt(self, call: Callable[[], T]) -> T:
        """Make a call of redis-py's, and raise `Unreachable` or `SharedRateError` in place of its errors."""
        try:
            return call()
        except (exceptions.RedisError, OSError) as error:
            said = str(error)
            is_login = isinstance(error, exceptions.AuthenticationError | exceptions.AuthorizationError)
            is_outage = isinstance(error, exceptions.ConnectionError | exceptions.TimeoutError | OSError)
        # Raised out here, so that the original, which may quote the password, is not its context.
        is_temporary = not is_login and (is_outage or _TEMPORARY.search(said))
        for password in filter(None, self._passwords):
            said = said.replace(text(password), "***")
        if is_temporary:
            raise Unreachable(said)
        if _ACROSS_SLOTS.search(said):
            raise SharedRateError(
                f"{self._title} keeps these rates in different cluster slots, so it cannot spend "
                "them together: put one tag in braces in their names, as in '{api}-calls' and '{api}-tokens'"
            )
        hint = "the user name and password" if is_login else "that this user's ACL allows it"
        raise SharedRateError(f"{self._title} turned the queue away (check {hint}): {said}")

    def _call(self, script: Any, keys: list[str], ask: str) -> Any:
        try:
            return script(keys, [ask])
        except exceptions.ReadOnlyError:
            # After a failover the host name may lead to the new master, but only on a new connection.
            with self._client.client() as borrower:  # type: ignore[no-untyped-call]
                borrower.connection.disconnect()
            raise

    def _subscribe(self, bell: str, hear: Callable[[str], None], goes_on: Callable[[], bool]) -> None:
        with self._client.pubsub() as subscription:
            subscription.subscribe(bell)
            while goes_on():
                if message := subscription.get_message(timeout=_LOOK_UP_EVERY):
                    # The confirmation makes up for any ring that came before it.
                    hear(text(message["data"]) if message["type"] == "message" else "")


def _client_for(given: str | Redis) -> Redis:
    """The user's own client, or a new one for a URL."""
    if isinstance(given, Redis):
        return given
    url = given.strip()
    try:
        parts = urlsplit(url)
        # redis-py would take a password with a raw / ? or # for the host, and skip a bad database.
        spills = "@" in parts.path + parts.fragment or ("@" in parts.query and "password=" not in parts.query)
        if not spills and (parts.scheme == "unix" or re.fullmatch(r"/?\d*/?", parts.path)):
            # redis-py's own defaults differ by version: from waiting for ever to ten retries of five seconds.
            client: Redis = Redis.from_url(
                parts.scheme + url[len(parts.scheme) :],
                socket_timeout=TIMEOUT,
                socket_connect_timeout=TIMEOUT,
                retry=Retry(NoBackoff(), 0),
            )
            client.connection_pool.make_connection()  # Checks the options, and opens nothing.
            client.connection_pool.reset()
            return client
    except (ValueError, TypeError, exceptions.RedisError):
        pass
    raise ValueError(
        "redis must be a URL such as redis://:password@host:6379/0, rediss://... or unix://..., with any "
        "/ ? or # in the password percent-encoded. The one given is not (and is not shown, being secret)"
    )

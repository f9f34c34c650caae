"""The server as the user named it, and errors from it that never show a password."""

import re
from collections.abc import Callable
from importlib.resources import files
from typing import TypeVar
from urllib.parse import urlsplit

from redis import Redis, exceptions
from redis.backoff import NoBackoff
from redis.retry import Retry
from redis.sentinel import SentinelConnectionPool

T = TypeVar("T")

# A server that takes longer than this to answer counts as unreachable.
TIMEOUT = 2.0
# What a server says while it is busy, starting, full or failing over. redis-py strips the code from some.
_TEMPORARY = re.compile(
    r"BUSY|busy running|LOADING|MASTERDOWN|MASTER is down|MISCONF|NOREPLICAS|No matching script"
    r"|read only|maxmemory|max number of clients"
)


class SharedRateError(RuntimeError):
    """The server turned us away, or holds the name at another rate. Waiting would not help."""


class Unreachable(Exception):
    """Waiting may help."""


def lua(*names: str) -> str:
    """One script made of these files of the package."""
    return "\n".join(files(__package__).joinpath(name).read_text(encoding="utf-8") for name in names)


class Server:
    """Where the server is. Given a URL, it holds no connection and can be pickled."""

    def __init__(self, given: object) -> None:
        if not isinstance(given, str | Redis):
            kind = f"{type(given).__module__}.{type(given).__name__}"
            raise TypeError(
                f"redis must be a URL or a redis.Redis (not an asyncio or cluster one), not a {kind}"
            )
        self._given = given.strip() if isinstance(given, str) else given
        self.is_url = isinstance(given, str)
        pool = self.client().connection_pool
        settings = pool.connection_kwargs
        passwords = [settings.get("password")]
        if isinstance(pool, SentinelConnectionPool):
            if not pool.is_master:
                raise ValueError("redis must be able to write: use sentinel.master_for(), not slave_for()")
            place = f"sentinel:{pool.service_name}"
            passwords.append(pool.sentinel_manager.sentinel_kwargs.get("password"))
        else:
            place = (
                settings.get("path") or f"{settings.get('host', 'localhost')}:{settings.get('port', 6379)}"
            )
        self.address = f"{place}/{settings.get('db', 0)}"
        self._passwords = [text(password) for password in passwords if password]

    def client(self) -> Redis:
        """The user's own client, or a new one for a URL. Give it to `dispose` afterwards."""
        return _client_for(self._given) if isinstance(self._given, str) else self._given

    def dispose(self, client: Redis) -> None:
        if self.is_url:
            client.connection_pool.disconnect()

    def attempt(self, call: Callable[[], T]) -> T:
        """Make a call of redis-py's, and raise `Unreachable` or `SharedRateError` in place of its errors."""
        try:
            return call()
        except (exceptions.RedisError, OSError) as error:
            said = str(error)
            is_login = isinstance(error, exceptions.AuthenticationError | exceptions.AuthorizationError)
            is_outage = isinstance(error, exceptions.ConnectionError | exceptions.TimeoutError | OSError)
        # Raised out here, so that the original, which may quote the password, is not its context.
        is_temporary = not is_login and (is_outage or _TEMPORARY.search(said))
        for password in self._passwords:
            said = said.replace(password, "***")
        if is_temporary:
            raise Unreachable(said)
        hint = "the user name and password" if is_login else "that this user's ACL allows it"
        raise SharedRateError(f"Redis at {self.address} turned the queue away (check {hint}): {said}")


def text(value: object) -> str:
    """A client gives bytes, unless it was told to decode its replies."""
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def _client_for(url: str) -> Redis:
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

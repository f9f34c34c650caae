"""A connection with our own timeouts, no retries, and errors that never show the password."""

import hashlib
import re
from typing import Any
from urllib.parse import urlsplit

import redis
from redis.backoff import NoBackoff
from redis.exceptions import AuthenticationError, AuthorizationError, NoScriptError, RedisError
from redis.retry import Retry

# redis-py's own defaults differ by version: from waiting for ever to ten retries of five seconds.
_TIMEOUT = 2.0
_PASSING = re.compile(r"BUSY|busy running|LOADING|MASTERDOWN|MASTER is down|MISCONF|read only|maxmemory")


class SharedRateError(RuntimeError):
    """The server turned us away, or holds the name at another rate. Waiting would not help."""


class Unreachable(Exception):
    """Waiting may help."""


class Server:
    """Where the server is. Holds no connection, so it can be shared, forked and (given a URL) pickled."""

    def __init__(self, given: object) -> None:
        if isinstance(given, redis.Redis):
            pool = given.connection_pool
        elif isinstance(given, str):
            pool = _pool_for(given.strip())
        else:
            kind = f"{type(given).__module__}.{type(given).__name__}"
            raise TypeError(
                f"redis must be a URL or a redis.Redis (not an asyncio or cluster one), not a {kind}"
            )
        self._given = given.strip() if isinstance(given, str) else given
        where = pool.connection_kwargs
        place = where.get("path") or f"{where.get('host', 'localhost')}:{where.get('port', 6379)}"
        self.address = f"{place}/{where.get('db', 0)}"

    def connect(self) -> "Connection":
        given = self._given
        return Connection(_pool_for(given) if isinstance(given, str) else given.connection_pool, self.address)


class Connection:
    def __init__(self, pool: redis.ConnectionPool, address: str) -> None:
        settings = dict(pool.connection_kwargs, retry=Retry(NoBackoff(), 0), health_check_interval=0)
        settings.update(socket_timeout=_TIMEOUT, socket_connect_timeout=_TIMEOUT)
        self._socket: Any = pool.connection_class(**settings)
        self._password = settings.get("password")
        self._address = address

    def run(self, script: str, keys: list[str], argument: str) -> Any:
        """Raises `Unreachable` or `SharedRateError`."""
        try:
            try:
                return self._call(
                    "EVALSHA", hashlib.sha1(script.encode()).hexdigest(), len(keys), *keys, argument
                )
            except NoScriptError:
                return self._call("EVAL", script, len(keys), *keys, argument)
        except (RedisError, OSError) as error:
            self.close()
            said = str(error).replace(str(self._password), "***") if self._password else str(error)
            is_refusal = isinstance(error, AuthenticationError | AuthorizationError)
            is_outage = isinstance(error, redis.ConnectionError | redis.TimeoutError | OSError)
        # Raised out here, so that the original, which may quote the password, is not its context.
        if not is_refusal and (is_outage or _PASSING.search(said)):
            raise Unreachable(said)
        hint = " (check the user name and password)" if is_refusal else ""
        raise SharedRateError(f"Redis at {self._address} turned us away{hint}: {said}")

    def _call(self, *command: object) -> Any:
        self._socket.send_command(*command)
        return self._socket.read_response()

    def close(self) -> None:
        self._socket.disconnect()


def _pool_for(url: str) -> redis.ConnectionPool:
    try:
        parts = urlsplit(url)
        # redis-py would take a password with a raw / ? or # for the host, and skip a bad database.
        spills = "@" in parts.path + parts.fragment or ("@" in parts.query and "password=" not in parts.query)
        if not spills and (parts.scheme == "unix" or re.fullmatch(r"/?\d*/?", parts.path)):
            pool: redis.ConnectionPool = redis.ConnectionPool.from_url(
                parts.scheme + url[len(parts.scheme) :]
            )
            pool.connection_class(**pool.connection_kwargs)  # Checks the options, and opens nothing.
            return pool
    except (ValueError, TypeError, RedisError):
        pass
    raise ValueError(
        "redis must be a URL such as redis://:password@host:6379/0, rediss://... or unix://..., with any "
        "/ ? or # in the password percent-encoded. The one given is not (and is not shown, being secret)"
    )

"""Runs Lua scripts on Valkey or Redis, one server or a cluster, in one round trip to each node."""

import contextlib
import functools
import itertools
import os
import re
import time
import urllib.parse
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import hiredis
import redis
from redis.backoff import NoBackoff
from redis.crc import key_slot
from redis.exceptions import RedisClusterException
from redis.retry import Retry

from rowdelta._utils.arguments import check_type
from rowdelta._utils.redaction import hiding_secrets_of, redacted
from rowdelta.errors import ArgumentError, StreamError

PASSWORD_VARIABLE = "ROWDELTA_ROW_STORE_PASSWORD"

_SCHEMES = {
    "redis": "redis",
    "rediss": "rediss",
    "valkey": "redis",
    "valkeys": "rediss",
    "unix": "unix",
}
_PARTS = re.compile(r"([^/?#]*@)?([^/?#]*)(.*)", re.DOTALL)  # the user, the hosts, and the rest
_OPTIONS = ("ssl_", "socket_", "db", "username", "password", "client_name")
_FAILURES = (redis.RedisError, RedisClusterException, OSError)
_PAUSE_SECONDS = 1.0  # after a timeout, calls fail at once, so that a queue of requests drains
_SCAN_COUNT = 4096
_MAX_ROUTES = 1 << 14


class ScriptCall(NamedTuple):
    """A Lua script with its arguments. All keys have one hash tag. It must be safe to repeat."""

    script: bytes
    keys: Sequence[bytes]
    args: Sequence[Any] = ()

    def command(self) -> tuple[Any, ...]:
        return b"EVAL", self.script, len(self.keys), *self.keys, *self.args


class StoreClient:
    """A connection pool for any number of threads. Each failure is a StreamError without secrets.

    Args:
        timeout: The seconds to wait for a node, unless the URL has ``?socket_timeout=``.

    Raises:
        ArgumentError: The URL is not that of a row store.
    """

    def __init__(self, url: str, timeout: float) -> None:
        self._urls = _urls_in(url)
        self._url = url
        self._options: dict[str, Any] = {
            "socket_timeout": timeout,
            "socket_connect_timeout": timeout,
            "password": os.environ.get(PASSWORD_VARIABLE),
            "protocol": 2,
            "retry": Retry(NoBackoff(), 1, (redis.ConnectionError,)),
        }
        self._client: Any = None
        self._pool_for = functools.lru_cache(maxsize=_MAX_ROUTES)(self._find_pool)
        self._has_failed = False
        self._paused_until = 0.0

    def __str__(self) -> str:
        return f"the row store {redacted(self._url)!r}"

    def run(self, calls: Sequence[ScriptCall]) -> list[Any]:
        """Return each call's reply. After a failure, any of them may have run."""
        with self._connected() as client:
            if not self._has_failed:
                with contextlib.suppress(redis.ConnectionError, redis.ResponseError):
                    return self._run_together(client, calls)
            # The library follows redirections, and finds a failed node's successor.
            try:
                return [client.execute_command("EVAL", *call.command()[1:]) for call in calls]
            finally:
                self._pool_for.cache_clear()

    def keys(self, prefix: str) -> Iterator[bytes]:
        """Yield the keys that begin with a prefix, which has no special character of a pattern."""
        with self._connected() as client:
            yield from client.scan_iter(match=f"{prefix}*", count=_SCAN_COUNT)

    def delete(self, keys: Sequence[bytes]) -> None:
        with self._connected() as client:
            client.unlink(*keys)

    def spread_tags(self, at_least: int) -> list[str]:
        """Return hash tags that take turns among a cluster's primaries, as many on each."""
        with self._connected() as client:
            if not isinstance(client, redis.RedisCluster):
                return [str(number) for number in range(at_least)]
            manager: Any = client.nodes_manager
            manager.initialize()
            by_node: dict[str, list[str]] = {
                nodes[0].name: [] for nodes in manager.slots_cache.values()
            }
            per_node = -(-at_least // len(by_node))
            for tag in map(str, itertools.count()):
                by_node[manager.get_node_from_slot(key_slot(tag.encode())).name].append(tag)
                if min(map(len, by_node.values())) == per_node:
                    break
            return [tags[turn] for turn in range(per_node) for tags in by_node.values()]

    @contextlib.contextmanager
    def _connected(self) -> Iterator[Any]:
        if time.monotonic() < self._paused_until:
            raise StreamError(f"{self} has just timed out")
        try:
            if self._client is None:
                self._client = self._connect()
            yield self._client
            self._has_failed = False
        except _FAILURES as error:
            self._has_failed = True
            if isinstance(error, redis.TimeoutError):
                self._paused_until = time.monotonic() + _PAUSE_SECONDS
            with hiding_secrets_of(self._url):
                raise StreamError(f"{self} fails: {type(error).__name__}: {error}") from None

    def _connect(self) -> redis.Redis | redis.RedisCluster:
        for url in self._urls[:-1]:
            with contextlib.suppress(*_FAILURES):
                return self._connect_to(url)
        return self._connect_to(self._urls[-1])

    def _connect_to(self, url: str) -> redis.Redis | redis.RedisCluster:
        try:
            server = redis.Redis.from_url(url, **self._options)
            server.ping()
        except (TypeError, ValueError):  # their messages would quote the URL
            raise ArgumentError(
                f"{self} has an option that is unknown, or has a bad value"
            ) from None
        try:
            server.execute_command("CLUSTER", "SLOTS")
        except redis.ResponseError:  # it is no cluster
            return server
        server.close()
        return redis.RedisCluster.from_url(url, dynamic_startup_nodes=False, **self._options)

    def _run_together(self, client: Any, calls: Sequence[ScriptCall]) -> list[Any]:
        """Send each node its calls, and only then read. A ``ClusterPipeline`` is much slower."""
        by_pool: dict[redis.ConnectionPool, list[int]] = {}
        for index, call in enumerate(calls):
            by_pool.setdefault(self._pool_for(call.keys[0]), []).append(index)
        replies: list[Any] = [None] * len(calls)
        connections: list[Any] = []
        try:
            for pool, indices in by_pool.items():
                connections.append(connection := pool.get_connection())
                commands = [hiredis.pack_command(calls[index].command()) for index in indices]
                connection.send_packed_command([b"".join(commands)])
            for connection, indices in zip(connections, by_pool.values(), strict=True):
                for index in indices:
                    replies[index] = connection.read_response()
        except BaseException:
            for connection in connections:  # or the next call would read the replies to this one
                connection.disconnect()
            raise
        finally:
            for pool, connection in zip(by_pool, connections, strict=False):
                pool.release(connection)
        return replies

    def _find_pool(self, key: bytes) -> redis.ConnectionPool:
        client = self._client
        if isinstance(client, redis.Redis):
            return client.connection_pool
        node = client.nodes_manager.get_node_from_slot(key_slot(key))
        return client.get_redis_connection(node).connection_pool


def _urls_in(url: str) -> list[str]:
    """Check a URL, and return one that the library knows for each host. No error quotes it."""
    check_type("row_store", url, str, "a URL such as 'redis://host:6379'")
    scheme, _, rest = url.partition("://")
    if scheme not in _SCHEMES or not rest:
        raise ArgumentError(
            "row_store must be a URL such as 'redis://host:6379', or 'rediss://host:6379' for TLS"
        )
    user, hosts, tail = _PARTS.fullmatch(rest).groups("")  # type: ignore[union-attr]
    urls = [f"{_SCHEMES[scheme]}://{user}{host}{tail}" for host in hosts.split(",")]
    try:
        parts = [urllib.parse.urlsplit(each) for each in urls]
        is_valid = "@" not in tail and all(each.port != 0 for each in parts)
    except ValueError:
        is_valid = False
    if not is_valid or (scheme != "unix" and not re.fullmatch(r"/?[0-9]*", parts[0].path)):
        raise ArgumentError(
            "row_store must have a valid port, a number as its database, and a percent-encoded "
            "password"
        )
    for name in urllib.parse.parse_qs(parts[0].query):
        if not name.startswith(_OPTIONS):
            raise ArgumentError(
                f"row_store has an unknown option; they begin with one of {_OPTIONS}"
            )
    return urls

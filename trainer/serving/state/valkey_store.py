"""The state in Valkey, which several servers can share."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import urlsplit

import orjson
import valkey

from jagline.configs.common.errors import UserError
from jagline.configs.common.versions import check_format
from jagline.trainer.serving.state.store import FORMAT, Cell, Records, Store, StoreUnavailableError, digest

log = logging.getLogger("jagline")

_EVENTS = "jagline:events:"  # and then the user: a sorted set of records by position
_USERS = "jagline:users"  # a sorted set by name, which can be paged through while it changes
_ERASED = "jagline:erased"
_CELLS = "jagline:cells"  # a hash from [item, column] to the value
_VERSIONS = "jagline:versions"  # a sorted set of [item, column] by version
_SETTINGS = "jagline:settings"
_TIMEOUT_SECONDS = 5
_USERS_PER_PAGE = 256

# Each script takes its rows as one JSON text, which costs the client far less than a command for each.
_ADD = """
    local limit, added = tonumber(ARGV[1]), 0
    for place, row in ipairs(cjson.decode(ARGV[2])) do
        local user, digest, events, key = row[1], row[2], row[3], KEYS[place + 2]
        if digest == '' or redis.call('SISMEMBER', KEYS[2], digest) == 0 then
            for _, event in ipairs(events) do
                added = added + redis.call('ZADD', key, 'NX', event[1], event[2])
            end
            redis.call('ZREMRANGEBYRANK', key, 0, -limit - 1)
            redis.call('ZADD', KEYS[1], 0, user)
        end
    end
    return added
"""
# Versions follow the clock, so that they go on rising after a failover has lost the latest writes.
_PUT_CELLS = """
    local now = redis.call('TIME')
    local latest = redis.call('ZRANGE', KEYS[2], -1, -1, 'WITHSCORES')[2] or 0
    local version = math.max(now[1] * 1000000 + now[2], tonumber(latest))
    for _, cell in ipairs(cjson.decode(ARGV[1])) do
        version = version + 1
        redis.call('HSET', KEYS[1], cell[1], cell[2])
        redis.call('ZADD', KEYS[2], string.format('%.0f', version), cell[1])
    end
"""


class ValkeyStore(Store):
    def __init__(self, url: str) -> None:
        try:
            parts = urlsplit(url)
            self.name = f"{parts.scheme}://{parts.hostname}:{parts.port or 6379}{parts.path}"
            if not parts.hostname or not (parts.path.strip("/") or "0").isdecimal():
                raise ValueError
            timeouts = {"socket_timeout": _TIMEOUT_SECONDS, "socket_connect_timeout": _TIMEOUT_SECONDS}
            # The client would otherwise take a certificate that was issued for any other host.
            secure = {"ssl_check_hostname": True} if parts.scheme in ("valkeys", "rediss") else {}
            self._client: Any = valkey.Valkey.from_url(url, **timeouts, **secure)
        except ValueError:
            raise UserError("Write a Valkey's address as valkey://[USER:PASSWORD@]HOST[:PORT][/NUMBER].") from None
        self._add = self._client.register_script(_ADD)
        self._put_cells = self._client.register_script(_PUT_CELLS)
        check_format(int(self.settle("format", str(FORMAT))), FORMAT, f"The state in {self.name}")
        self._warn_of_losses()

    def add(self, records: Records, limit: int, skip_erased: bool = False) -> int:
        rows = [
            [user, digest(user) if skip_erased else "", [[repr(place), record.decode()] for place, record in events]]
            for user, events in records.items()
        ]
        with self._reporting():
            return int(self._add([_USERS, _ERASED, *(_EVENTS + user for user in records)], [limit, orjson.dumps(rows)]))

    def records(self, user: str) -> list[bytes]:
        with self._reporting():
            return list(self._client.zrange(_EVENTS + user, 0, -1))

    def users(self) -> Iterator[tuple[str, list[bytes]]]:
        after = b"-"
        with self._reporting():
            while users := self._client.zrangebylex(_USERS, after, "+", 0, _USERS_PER_PAGE):
                reads = self._client.pipeline(transaction=False)
                for user in users:
                    reads.zrange(_EVENTS.encode() + user, 0, -1)
                yield from zip(map(bytes.decode, users), reads.execute(), strict=True)
                after = b"(" + users[-1]

    def erase(self, user: str) -> int:
        with self._reporting():
            steps = self._client.pipeline().zcard(_EVENTS + user).delete(_EVENTS + user)
            return int(steps.zrem(_USERS, user).sadd(_ERASED, digest(user)).execute()[0])

    def put_cells(self, cells: Sequence[Cell]) -> None:
        rows = [[orjson.dumps([cell.item, cell.column]).decode(), cell.value.decode()] for cell in cells]
        with self._reporting():
            self._put_cells([_CELLS, _VERSIONS], [orjson.dumps(rows)])

    def cells_after(self, version: int, most: int) -> tuple[list[Cell], int]:
        with self._reporting():
            changed = self._client.zrangebyscore(_VERSIONS, f"({version}", "+inf", 0, most, withscores=True)
            if not changed:
                return [], version
            names = [name for name, _ in changed]
            values = self._client.hmget(_CELLS, names)
        places = map(orjson.loads, names)
        cells = [Cell(item, column, value or b"null") for (item, column), value in zip(places, values, strict=True)]
        return cells, int(changed[-1][1])

    def setting(self, name: str) -> str | None:
        with self._reporting():
            value = self._client.hget(_SETTINGS, name)
        return None if value is None else str(value.decode())

    def settle(self, name: str, value: str) -> str:
        with self._reporting():
            steps = self._client.pipeline().hsetnx(_SETTINGS, name, value).hget(_SETTINGS, name)
            return str(steps.execute()[1].decode())

    def close(self) -> None:
        self._client.close()

    def _warn_of_losses(self) -> None:
        with self._reporting(), suppress(valkey.ResponseError):  # a hosted Valkey may not tell
            facts = self._client.info()
            if not facts.get("aof_enabled"):
                log.warning("%s would lose its latest events in a crash. Start it with --appendonly yes.", self.name)
            if facts.get("maxmemory") and facts.get("maxmemory_policy", "").startswith("allkeys"):
                raise UserError(f"{self.name} drops keys when it is full. Set its maxmemory-policy to noeviction.")

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except valkey.ValkeyError as error:
            raise StoreUnavailableError(f"Cannot use the state in {self.name}: {str(error).rstrip('.')}.") from None

"""Keeps the state in Valkey, which several servers can share."""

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

_EVENTS = "jagline:events:"  # followed by the user: a sorted set of records by position
_USERS = "jagline:users"  # a sorted set by name, which can be paged through while it changes
_ERASED = "jagline:erased"
_CELLS = "jagline:cells"  # a hash from [item, column] to the value
_VERSIONS = "jagline:versions"  # a sorted set of [item, column] by version
_SETTINGS = "jagline:settings"
_TIMEOUT_SECONDS = 5
_USERS_PER_PAGE = 256

# Each script takes its rows as one JSON text, which costs the client far less than a command for each.
_ADD = """
    local limit = tonumber(ARGV[1])
    local added = 0
    for index, row in ipairs(cjson.decode(ARGV[2])) do
        local user, digest, events = row[1], row[2], row[3]
        local key = KEYS[index + 2]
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
        check_format(int(self.set_once("format", str(FORMAT))), FORMAT, f"The state in {self.name}")
        self._check_durability()

    def add(self, records: Records, limit: int, skip_erased: bool = False) -> int:
        rows = []
        for user, events in records.items():
            pairs = [[repr(position), record.decode()] for position, record in events]
            rows.append([user, digest(user) if skip_erased else "", pairs])
        keys = [_USERS, _ERASED, *(_EVENTS + user for user in records)]
        with self._translating_errors():
            return int(self._add(keys, [limit, orjson.dumps(rows)]))

    def records(self, user: str) -> list[bytes]:
        with self._translating_errors():
            return list(self._client.zrange(_EVENTS + user, 0, -1))

    def users(self) -> Iterator[tuple[str, list[bytes]]]:
        after = b"-"
        with self._translating_errors():
            while users := self._client.zrangebylex(_USERS, after, "+", 0, _USERS_PER_PAGE):
                reads = self._client.pipeline(transaction=False)
                for user in users:
                    reads.zrange(_EVENTS.encode() + user, 0, -1)
                yield from zip(map(bytes.decode, users), reads.execute(), strict=True)
                after = b"(" + users[-1]

    def erase(self, user: str) -> int:
        with self._translating_errors():
            steps = self._client.pipeline().zcard(_EVENTS + user).delete(_EVENTS + user)
            return int(steps.zrem(_USERS, user).sadd(_ERASED, digest(user)).execute()[0])

    def put_cells(self, cells: Sequence[Cell]) -> None:
        rows = [[orjson.dumps([cell.item, cell.column]).decode(), cell.value.decode()] for cell in cells]
        with self._translating_errors():
            self._put_cells([_CELLS, _VERSIONS], [orjson.dumps(rows)])

    def cells_after(self, version: int, limit: int) -> tuple[list[Cell], int]:
        with self._translating_errors():
            changed = self._client.zrangebyscore(_VERSIONS, f"({version}", "+inf", 0, limit, withscores=True)
            if not changed:
                return [], version
            names = [name for name, _ in changed]
            values = self._client.hmget(_CELLS, names)
        cells = []
        for name, value in zip(names, values, strict=True):
            item, column = orjson.loads(name)
            cells.append(Cell(item, column, value or b"null"))
        _, last_version = changed[-1]
        return cells, int(last_version)

    def setting(self, name: str) -> str | None:
        with self._translating_errors():
            value = self._client.hget(_SETTINGS, name)
        return None if value is None else str(value.decode())

    def set_once(self, name: str, value: str) -> str:
        with self._translating_errors():
            steps = self._client.pipeline().hsetnx(_SETTINGS, name, value).hget(_SETTINGS, name)
            return str(steps.execute()[1].decode())

    def close(self) -> None:
        self._client.close()

    def _check_durability(self) -> None:
        """Warns of a Valkey that a crash would set back, and refuses one that evicts keys."""
        with self._translating_errors(), suppress(valkey.ResponseError):  # a hosted Valkey may refuse INFO
            info = self._client.info()
            if not info.get("aof_enabled"):
                log.warning("%s would lose its latest events in a crash. Start it with --appendonly yes.", self.name)
            if info.get("maxmemory") and info.get("maxmemory_policy", "").startswith("allkeys"):
                raise UserError(f"{self.name} drops keys when it is full. Set its maxmemory-policy to noeviction.")

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            yield
        except valkey.ValkeyError as error:
            raise StoreUnavailableError(f"Cannot use the state in {self.name}: {str(error).rstrip('.')}.") from None

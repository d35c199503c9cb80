"""Whose each context is, and which replica has it."""

import asyncio
import re
import secrets
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field

from xinf.api.keyring import Caller
from xinf.cluster.gateway import Gateway
from xinf.cluster.transport import NO_ANSWER
from xinf.errors import (
    ConflictError,
    GoneError,
    NotFoundError,
    OverloadedError,
    UnavailableError,
    XinfError,
)
from xinf.model.llm.contexts.operations import DELETED, EXPIRED, GONE, LOST, Outcome, gone
from xinf.protocol.contexts import ID_PREFIX, ContextDescription

_GONE_KEPT = 1024  # for each key, so that they get a 410 and not a 404
_ID = re.compile(rf"{ID_PREFIX}(?P<run>[0-9a-f]{{8}})[0-9a-f]{{24}}")


@dataclass(eq=False)
class Record:
    id: str
    owner: Caller
    uid: str
    replica_id: str
    adapter: str | None
    name: str | None
    idle_timeout: float
    latest: Outcome = Outcome(0, 0, (), ())  # noqa: RUF009 - it is immutable
    last_used: float = field(default_factory=time.monotonic)
    loss: str | None = None  # the message of its 410
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)

    def describe(self, outcome: Outcome | None = None) -> ContextDescription:
        """Takes note of the outcome, if there is a new one."""
        if outcome is not None:
            self.latest = outcome.without_details()
        return ContextDescription(
            id=self.id,
            model=self.uid,
            adapter=self.adapter,
            name=self.name,
            idle_timeout=self.idle_timeout,
            length=self.latest.length,
            computed_tokens=self.latest.computed_tokens,
            hidden=list(self.latest.hidden),
            dropped=list(self.latest.dropped),
        )

    def explain(self, error: XinfError) -> XinfError:
        """A replica that cannot be reached has taken the context with it. A silent one may not."""
        if isinstance(error, UnavailableError) and error.code != NO_ANSWER:
            error = gone(LOST)
        if isinstance(error, GoneError):
            self.loss = error.message
        return error


class ContextDirectory:
    """Each key sees only its own."""

    def __init__(self, gateway: Gateway, quota: int) -> None:
        self._gateway = gateway
        self._quota = quota
        self._run = secrets.token_hex(4)  # in each id, to know one from before a restart
        self._records: defaultdict[Caller, dict[str, Record]] = defaultdict(dict)

    def new_id(self) -> str:
        return f"{ID_PREFIX}{self._run}{secrets.token_hex(12)}"

    def live(self, owner: Caller) -> list[Record]:
        return [record for record in self._records[owner].values() if not self.loss_of(record)]

    def find(self, owner: Caller, id_or_name: str) -> Record:
        """It may be gone. A name means the newest context that had it."""
        records = self._records[owner]
        named = (each for each in reversed(records.values()) if each.name == id_or_name)
        if record := records.get(id_or_name) or next(named, None):
            return record
        if (parts := _ID.fullmatch(id_or_name)) and parts["run"] != self._run:
            raise gone("the server has restarted since it was made")
        raise NotFoundError(
            f"This key has no context {id_or_name!r:.140}. See GET /v1/contexts.",
            code="context_not_found",
        )

    def loss_of(self, record: Record) -> GoneError | None:
        if record.loss:
            return GoneError(record.loss, code=GONE)
        if not record.lock.locked() and time.monotonic() > record.last_used + record.idle_timeout:
            return gone(EXPIRED)
        return None if self._gateway.has_replica(record.uid, record.replica_id) else gone(LOST)

    @contextmanager
    def adding(self, record: Record) -> Iterator[None]:
        """It has its name and its share of the quota at once, and loses them if the block fails."""
        records, live = self._records[record.owner], self.live(record.owner)
        if len(live) >= self._quota:
            raise OverloadedError(
                f"This key has {len(live)} contexts, which is its quota. Delete some, or wait for "
                "their idle_timeout.",
                code="context_quota_exceeded",
            )
        if record.name is not None and any(each.name == record.name for each in live):
            raise ConflictError(
                f"This key already has a context named {record.name!r}.", param="name"
            )
        if len(records) >= len(live) + 2 * _GONE_KEPT:
            for old in [each for each in records.values() if each not in live][:_GONE_KEPT]:
                self.remove(old)
        records[record.id] = record
        try:
            yield
        except BaseException:
            self.remove(record)
            raise
        record.last_used = time.monotonic()

    def remove(self, record: Record) -> None:
        record.loss = record.loss or gone(DELETED).message  # for those that wait for their turn
        self._records[record.owner].pop(record.id, None)

    @asynccontextmanager
    async def turn(self, record: Record) -> AsyncIterator[None]:
        """Operations on one context run in the order of their arrival."""
        with self.using(record):
            async with record.lock:
                if loss := self.loss_of(record):
                    raise loss
                yield

    @contextmanager
    def using(self, record: Record) -> Iterator[None]:
        if loss := self.loss_of(record):
            raise loss
        try:
            yield
        except XinfError as error:
            raise record.explain(error) from None
        finally:
            record.last_used = time.monotonic()

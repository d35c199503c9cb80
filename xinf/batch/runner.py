"""Runs the rows of an input that have no result yet, and journals each result as it comes."""

import asyncio
from array import array
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from dataclasses import dataclass, field

from xinf.batch import results
from xinf.batch.disk import paced
from xinf.batch.inputs import Input
from xinf.batch.journal import Journal
from xinf.batch.models import Models, Service, ends_job
from xinf.batch.results import Stored, Tokens
from xinf.batch.rows import Json, Row
from xinf.errors import ConflictError, XinfError


@dataclass(slots=True)
class Progress:
    total: int = 0
    succeeded: int = 0
    failed: int = 0
    reused: int = 0  # of those two, the results of earlier runs
    tokens: Tokens = field(default_factory=Tokens)
    waiting: str | None = None  # the refusal that is being waited out


class Job:
    """Call `identify`, `recall` each earlier result, `plan`, `run`, and then read `outcomes`."""

    def __init__(
        self,
        rows: Input,
        journal: Journal,
        service: Service,
        on_change: Callable[[Progress], object],
    ) -> None:
        self.progress = Progress()
        self.identities: Mapping[str, str] = {}  # by uid
        self.latencies = array("d")  # of the rows that succeeded in this run
        self._rows = rows
        self._journal = journal
        self._models = Models(service, self._note_wait)
        self._on_change = on_change
        self._results: dict[str, Stored] = {}  # by key

    async def identify(self) -> None:
        self.identities = await self._models.identify(self._rows)

    def recall(self, stored: Stored) -> None:
        """Take a result as final. A row that is to be tried again is one that is not recalled."""
        self._results[stored.key] = stored

    async def plan(self) -> list[Stored]:
        """Count what is done. Returns the recalled results that no row asks for any more."""
        self.progress.total = self._rows.count
        recalled, self._results = self._results, {}
        async for _, key in paced(self._keyed() if recalled else ()):
            if stored := recalled.pop(key, None):
                self._count(stored)
                self.progress.reused += 1
        self._on_change(self.progress)
        return list(recalled.values())

    async def run(self, slots: asyncio.Semaphore) -> None:
        """A row holds one of the slots while it runs. Raises what stops the whole job."""
        try:
            async with asyncio.TaskGroup() as whole:
                syncing = whole.create_task(self._journal.keep_syncing())
                async with asyncio.TaskGroup() as running:
                    async for row, key in paced(self._keyed()):
                        if key not in self._results:
                            await self._start(running, slots, row, key)
                syncing.cancel()
        except ExceptionGroup as group:
            cause: Exception = group
            while isinstance(cause, ExceptionGroup):
                cause = cause.exceptions[0]
            raise cause from cause.__cause__

    async def outcomes(self) -> AsyncIterator[tuple[Row, str, Stored | None]]:
        """In the input's order: each row, its key, and its result if it has one."""
        async for row, key in paced(self._keyed()):
            yield row, key, self._results.get(key)

    def _keyed(self) -> Iterator[tuple[Row, str]]:
        return ((row, row.key(self.identities[row.model])) for row in self._rows)

    async def _start(
        self, running: asyncio.TaskGroup, slots: asyncio.Semaphore, row: Row, key: str
    ) -> None:
        await slots.acquire()
        answering = self._answer(row, key)
        try:
            running.create_task(answering).add_done_callback(lambda _: slots.release())
        except RuntimeError:  # another row has just stopped the job
            answering.close()
            slots.release()
            raise

    async def _answer(self, row: Row, key: str) -> None:
        try:
            reply, seconds = await self._models.ask(row, self.identities[row.model])
            _refuse_if_aborted(reply)
        except XinfError as error:
            if ends_job(error):
                raise
            line = results.failure(row, key, error)
        else:
            line = results.success(row, key, reply)
            self.latencies.append(seconds)
        self._count(self._journal.append(line))
        self.progress.waiting = None
        self._on_change(self.progress)

    def _count(self, stored: Stored) -> None:
        self._results[stored.key] = stored
        self.progress.succeeded += stored.has_succeeded
        self.progress.failed += not stored.has_succeeded
        self.progress.tokens = self.progress.tokens.plus(stored.tokens)

    def _note_wait(self, error: XinfError) -> None:
        self.progress.waiting = error.message
        self._on_change(self.progress)


def _refuse_if_aborted(reply: Json) -> None:
    """An aborted request gets a 200 and the text so far, which must not be kept as its answer."""
    if any(choice.get("finish_reason") == "abort" for choice in reply.get("choices", ())):
        raise ConflictError("The request was aborted before its answer was whole.", code="aborted")

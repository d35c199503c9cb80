"""One batch's way from `validating` to its end. It can begin again from any saved step."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from xinf.api.batches.files import Files
from xinf.api.batches.inside import InsideClient
from xinf.api.batches.records import Record, Records
from xinf.batch import results
from xinf.batch.disk import STORAGE_ERROR
from xinf.batch.inputs import Input, InvalidRowsError, problem_at
from xinf.batch.journal import Journal
from xinf.batch.models import Service
from xinf.batch.rows import Json, Row, RowReader
from xinf.batch.runner import Job, Progress
from xinf.errors import XinfError
from xinf.protocol import batch as wire

logger = logging.getLogger(__name__)

_DISK_RETRY_SECONDS = 10

Ending = Literal["completed", "failed", "expired", "cancelled"]
_NOT_RUN = {  # OpenAI's words for the first
    "expired": "This request could not be executed before the completion window expired.",
    "cancelled": "The batch was cancelled before this request had its answer.",
    "failed": "The batch failed before this request had its answer. Its `errors` say why.",
}


class BatchRecord(Record):
    batch: wire.Batch
    output_lifetime: wire.Lifetime | None = None
    identities: dict[str, str] = Field(
        default={}
    )  # of its models, by uid, once its rows have passed
    ending: Ending | None = None  # decided before the results are written
    result_ids: tuple[str, str] | None = None  # of its output and error files, chosen then too

    @property
    def is_over(self) -> bool:
        return self.batch.status == self.ending


@dataclass(frozen=True, slots=True)
class Share:
    """What the batches of one key may do at once."""

    batches: asyncio.Semaphore
    rows: asyncio.Semaphore


def journal_path(records: Records[BatchRecord], batch_id: str) -> Path:
    return records.folder / f"{batch_id}.journal"


class Run:
    def __init__(
        self,
        record: BatchRecord,
        records: Records[BatchRecord],
        files: Files,
        client: InsideClient,
        share: Share,
    ) -> None:
        self.record = record
        self._records = records
        self._files = files
        self._client = client
        self._share = share
        self._counts: dict[str, Any] = {}  # fields that are newer than the record's
        self._hitch: dict[str, Any] = {}  # and one that is never saved
        self._saving = asyncio.Lock()
        self._is_cancelled = asyncio.Event()
        if record.batch.status == "cancelling":
            self._is_cancelled.set()

    @property
    def batch(self) -> wire.Batch:
        return self.record.batch.model_copy(update=self._counts | self._hitch)

    async def cancel(self) -> None:
        async with self._saving:
            if self.record.ending is None and not self._is_cancelled.is_set():
                await self._save({"status": "cancelling", "cancelling_at": int(time.time())})
                self._is_cancelled.set()

    async def see_through(self) -> None:
        while not self.record.is_over:
            try:
                await self._attempt()
            except XinfError as error:  # the disk's, so there may be no room even for an ending
                logger.warning("%s waits. %s", self.record.id, error)
                waiting = "The batch waits until the server can use its disk. See the server's log."
                self._hitch = {"errors": _listed([problem_at(None, waiting, STORAGE_ERROR)])}
                await asyncio.sleep(_DISK_RETRY_SECONDS)
                self._hitch = {}

    async def _attempt(self) -> None:
        record, has_turn = self.record, False

        async def take_turn() -> None:
            nonlocal has_turn
            has_turn = await self._share.batches.acquire()

        try:
            await self._until_stopped(take_turn)
            source = self._files.content_path(record.batch.input_file_id)
            with (
                Journal(journal_path(self._records, record.id)) as journal,
                Input(source, self._records.folder) as rows,
                self._files.reserving(record.owner) as reserve,
            ):
                await self._work(rows, journal, reserve)
                journal.remove()
        finally:
            if has_turn:
                self._share.batches.release()

    async def _work(self, rows: Input, journal: Journal, reserve: Callable[[int], None]) -> None:
        async def send(row: Row) -> Json:
            self._files.check_quota(self.record.owner)
            return await self._client.send(row)

        def on_change(progress: Progress) -> None:
            reserve(journal.size)
            self._counts = _counted(progress)

        job = Job(rows, journal, Service(self._client.describe, send), on_change)
        if not await self._prepare(rows, job):
            await self._end({})
            return
        async for stored in journal.read():
            job.recall(stored)
        await job.plan()
        await self._until_stopped(lambda: job.run(self._share.rows))
        await self._decide("completed")
        await self._end(await self._publish(job))

    async def _prepare(self, rows: Input, job: Job) -> bool:
        """False if it ends with no row run."""
        if not self.record.identities:
            await self._until_stopped(lambda: self._validate(rows, job))
            return bool(self.record.identities)
        job.identities = self.record.identities
        try:
            await self._load(rows)
        except InvalidRowsError as error:  # its file was changed on the disk
            await self._decide("failed", error.problems)
            return False
        return True

    async def _load(self, rows: Input) -> None:
        await rows.load(RowReader(endpoint=self.record.batch.endpoint), wire.MAX_BATCH_ROWS)

    async def _validate(self, rows: Input, job: Job) -> None:
        await self._load(rows)
        await job.identify()
        uid, *others = job.identities
        async with self._saving:
            if not self._is_cancelled.is_set():
                began = {"status": "in_progress", "in_progress_at": int(time.time())}
                fields = began | _counted(Progress(rows.count)) | {"model": None if others else uid}
                await self._save(fields, identities=dict(job.identities))

    async def _until_stopped(self, step: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Take a step, unless a cancel, the deadline or its own failure decides the ending."""
        seconds_left = self.record.batch.expires_at - time.time()
        if self.record.ending is None and seconds_left > 0 and not self._is_cancelled.is_set():
            working = asyncio.create_task(step())
            tasks = working, asyncio.create_task(self._is_cancelled.wait())
            try:
                await asyncio.wait(tasks, timeout=seconds_left, return_when="FIRST_COMPLETED")
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks)
            if not working.cancelled():
                if error := working.exception():
                    await self._decide("failed", _problems_of(error))
                return
        await self._decide("expired")

    async def _decide(self, ending: Ending, problems: Sequence[wire.BatchProblem] = ()) -> None:
        """The first decision holds, and a cancel comes before any."""
        async with self._saving:
            if self.record.ending is not None:
                return
            fields: dict[str, Any] = {"errors": _listed(problems)} if problems else {}
            if self._is_cancelled.is_set():
                ending = "cancelled"
            elif self.record.identities:
                fields |= {"status": "finalizing", "finalizing_at": int(time.time())}
            ids = self._files.records.new_id(), self._files.records.new_id()
            await self._save(fields, ending=ending, result_ids=ids)

    async def _publish(self, job: Job) -> dict[str, Any]:
        """Every row is in one of the two files. Returns the batch's fields that say so."""
        record, progress = self.record, job.progress
        assert record.result_ids is not None
        counts = {"output": progress.succeeded, "error": progress.total - progress.succeeded}
        fields = _counted(replace(progress, failed=counts["error"]))
        for (kind, count), file_id in zip(counts.items(), record.result_ids, strict=True):
            if not count:
                continue
            if self._files.records.get(file_id) is None:  # or it was written before a restart
                name, lines = f"{record.id}_{kind}.jsonl", self._lines(job, kind == "output")
                lifetime = record.output_lifetime
                await self._files.add(file_id, record.owner, name, "batch_output", lifetime, lines)
            fields[f"{kind}_file_id"] = file_id
        return fields

    async def _lines(self, job: Job, of_successes: bool) -> AsyncIterator[bytes]:
        ending = str(self.record.ending)
        async for row, key, stored in job.outcomes():
            if stored is None and not of_successes:
                cause = XinfError(_NOT_RUN[ending], code=f"batch_{ending}")
                yield results.failure(row, key, cause, was_sent=False)
            elif stored and stored.has_succeeded == of_successes:
                yield stored.read()

    async def _end(self, fields: dict[str, Any]) -> None:
        ending = self.record.ending
        async with self._saving:
            await self._save(fields | {"status": ending, f"{ending}_at": int(time.time())})
            self._counts = {}

    async def _save(self, fields: dict[str, Any], **own: Any) -> None:
        batch = self.record.batch.model_copy(update=self._counts | fields)
        record = self.record.model_copy(update={"batch": batch, **own})
        await self._records.save(record)
        self.record = record


def _problems_of(error: BaseException) -> Sequence[wire.BatchProblem]:
    """A fault of the disk is raised again, since it may pass."""
    if isinstance(error, InvalidRowsError):
        return error.problems
    if not isinstance(error, XinfError):
        logger.error("A batch hit a bug.", exc_info=error)
        error = XinfError("The server hit a bug. Its log has the details.")
    if error.code == STORAGE_ERROR:
        raise error
    return [problem_at(None, error.message, error.code or error.type, error.param)]


def _listed(problems: Sequence[wire.BatchProblem]) -> wire.BatchProblems:
    return wire.BatchProblems(data=list(problems))


def _counted(progress: Progress) -> dict[str, Any]:
    tokens = progress.tokens
    return {
        "request_counts": wire.RequestCounts(
            total=progress.total, completed=progress.succeeded, failed=progress.failed
        ),
        "usage": wire.BatchUsage(
            input_tokens=tokens.prompt,
            input_tokens_details=wire.InputDetails(cached_tokens=tokens.cached),
            output_tokens=tokens.completion,
            output_tokens_details=wire.OutputDetails(reasoning_tokens=tokens.reasoning),
            total_tokens=tokens.prompt + tokens.completion,
        ),
    }

"""All the batches of a server: it starts them, finds them again after a restart, and clears up."""

import asyncio
import logging
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from fastapi import FastAPI

from xinf import settings
from xinf.api.batches.files import Files
from xinf.api.batches.inside import InsideClient
from xinf.api.batches.records import Records
from xinf.api.batches.run import BatchRecord, Run, Share, journal_path
from xinf.api.keyring import Caller
from xinf.batch.disk import explained
from xinf.errors import ConflictError, InvalidRequestError, XinfError
from xinf.protocol.batch import DAY_SECONDS, RETENTION_SECONDS, Batch, BatchRequest

logger = logging.getLogger(__name__)

BATCHES_AT_ONCE = 4  # of one key
ROWS_AT_ONCE = 16  # over all of them: half of an engine's batch, so that others are still served
_SWEEP_SECONDS = 60


@asynccontextmanager
async def running_batches(app: FastAPI) -> AsyncIterator[None]:
    desk = app.state.batches = Desk(app, settings.home(), settings.files_quota_bytes())
    try:
        desk.open()
        yield
    finally:
        await desk.close()


class Desk:
    def __init__(self, app: FastAPI, home: Path, quota_bytes: int) -> None:
        self.files = Files(home / "files", quota_bytes)
        self.records = Records(home / "batches", BatchRecord, "batch_")
        self._app = app
        self._runs: dict[str, Run] = {}  # by id, until they end
        self._readers: Counter[str] = Counter()  # how many of those need each file
        self._tasks: set[asyncio.Task[None]] = set()
        self._shares: defaultdict[str | None, Share] = defaultdict(
            lambda: Share(asyncio.Semaphore(BATCHES_AT_ONCE), asyncio.Semaphore(ROWS_AT_ONCE))
        )

    def open(self) -> None:
        for record in self.records:
            if record.is_over:
                with explained(f"use {self.records.folder}"):
                    journal_path(self.records, record.id).unlink(missing_ok=True)
            else:
                self._readers[record.batch.input_file_id] += 1
                self._start(record)
        self._in_background(self._keep_sweeping())

    async def close(self) -> None:
        """Each batch stays as it was last saved, with its journal."""
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def create(self, caller: Caller, request: BatchRequest) -> Batch:
        self.records.check_room(caller.name)
        source = self.files.records.find(caller, request.input_file_id, "input_file_id")
        if source.file.purpose != "batch":
            problem = f"input_file_id: {source.id} is a batch's result. Name an uploaded file."
            raise InvalidRequestError(problem, param="input_file_id")
        now = int(time.time())
        batch = Batch(
            id=self.records.new_id(),
            endpoint=request.endpoint,
            input_file_id=source.id,
            metadata=request.metadata,
            created_at=now,
            expires_at=now + DAY_SECONDS,
        )
        lifetime = request.output_expires_after
        record = BatchRecord(id=batch.id, owner=caller.name, batch=batch, output_lifetime=lifetime)
        self._readers[source.id] += 1
        try:
            await self.records.save(record)
        except BaseException:
            self._readers[source.id] -= 1
            raise
        self._start(record)
        return batch

    def describe(self, record: BatchRecord) -> Batch:
        return run.batch if (run := self._runs.get(record.id)) else record.batch

    async def cancel(self, caller: Caller, batch_id: str) -> Batch:
        self.records.find(caller, batch_id)
        if run := self._runs.get(batch_id):
            await run.cancel()
        batch = self.describe(self.records.find(caller, batch_id))
        if batch.status not in ("cancelling", "cancelled"):
            raise ConflictError(f"It is too late to cancel {batch_id}: it is {batch.status}.")
        return batch

    def delete_file(self, caller: Caller, file_id: str) -> None:
        record = self.files.records.find(caller, file_id)
        if self._readers[file_id]:
            raise ConflictError(
                f"{file_id} is the input of a batch that has not ended. Cancel that, or wait.",
                code="file_in_use",
            )
        self.files.remove(record)

    def _start(self, record: BatchRecord) -> None:
        client, share = InsideClient(self._app, record.owner), self._shares[record.owner]
        self._runs[record.id] = Run(record, self.records, self.files, client, share)
        self._in_background(self._follow(record))

    async def _follow(self, record: BatchRecord) -> None:
        try:
            await self._runs[record.id].see_through()
        except Exception:
            logger.exception("%s hit a bug, and waits for the next start.", record.id)
            return
        del self._runs[record.id]
        self._readers -= Counter([record.batch.input_file_id])

    def _in_background(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _keep_sweeping(self) -> None:
        while True:
            try:
                self.files.remove_expired(in_use=+self._readers)
                for record in list(self.records):
                    if record.is_over and _ended_at(record) + RETENTION_SECONDS <= time.time():
                        self.records.remove(record)
            except XinfError as error:
                logger.warning("%s", error)
            await asyncio.sleep(_SWEEP_SECONDS)


def _ended_at(record: BatchRecord) -> int:
    return int(getattr(record.batch, f"{record.ending}_at"))

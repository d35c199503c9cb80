"""Uploads and batch results on disk, within each key's quota. A file's name is only ever text."""

import time
from collections import Counter
from collections.abc import AsyncIterable, Callable, Container, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from xinf.api.batches.records import Record, Records
from xinf.batch.disk import replacing
from xinf.batch.models import QUOTA_EXCEEDED
from xinf.errors import RequestTooLargeError
from xinf.protocol.batch import RETENTION_SECONDS, FileObject, Lifetime


class FileRecord(Record):
    file: FileObject


class Files:
    def __init__(self, folder: Path, quota_bytes: int) -> None:
        self.records = Records(folder, FileRecord, "file-")
        self._quota_bytes = quota_bytes
        self._used: Counter[str | None] = Counter()  # by owner, with what is still being written
        for record in self.records:
            self._used[record.owner] += record.file.bytes

    def content_path(self, file_id: str) -> Path:
        return self.records.folder / f"{file_id}.jsonl"

    def check_quota(self, owner: str | None, more_bytes: int = 0) -> None:
        if (needed := self._used[owner] + more_bytes) > self._quota_bytes:
            raise RequestTooLargeError(
                f"This key's files would take {needed} bytes, and its quota is "
                f"{self._quota_bytes}. Delete some, or have XINF_FILES_QUOTA_MIB raised.",
                code=QUOTA_EXCEEDED,
            )

    @contextmanager
    def reserving(self, owner: str | None) -> Iterator[Callable[[int], None]]:
        """For something that grows: give the function its size, which counts until the end."""
        held = 0

        def resize(num_bytes: int) -> None:
            nonlocal held
            self._used[owner] += num_bytes - held
            held = num_bytes

        try:
            yield resize
        finally:
            resize(0)

    async def add(
        self,
        file_id: str,
        owner: str | None,
        filename: str,
        purpose: Literal["batch", "batch_output"],
        lifetime: Lifetime | None,
        content: AsyncIterable[bytes],
    ) -> FileObject:
        async with replacing(self.content_path(file_id)) as stored:
            async for chunk in content:
                stored.write(chunk)
            size = stored.tell()
        now = int(time.time())
        file = FileObject(
            id=file_id,
            bytes=size,
            created_at=now,
            expires_at=now + (lifetime.seconds if lifetime else RETENTION_SECONDS),
            filename=filename,
            purpose=purpose,
        )
        try:
            await self.records.save(FileRecord(id=file_id, owner=owner, file=file))
        except Exception:
            self.content_path(file_id).unlink()
            raise
        self._used[owner] += size
        return file

    def remove(self, record: FileRecord) -> None:
        self.records.remove(record, self.content_path(record.id))
        self._used[record.owner] -= record.file.bytes

    def remove_expired(self, in_use: Container[str]) -> None:
        for record in list(self.records):
            if record.file.expires_at <= time.time() and record.id not in in_use:
                self.remove(record)

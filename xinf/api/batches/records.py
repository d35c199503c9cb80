"""Things that belong to a key, each as one JSON file in a folder and all of them in memory."""

import re
import secrets
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Generic, TypeVar

from pydantic import BaseModel
from pydantic_core import from_json

from xinf.api.keyring import Caller
from xinf.batch.disk import check_format, explained, replacing
from xinf.errors import InvalidRequestError, NotFoundError, XinfError
from xinf.protocol.batch import Batch, FileObject, Page

FORMAT_VERSION = 1
MAX_RECORDS = 10_000  # of each kind, for one key


class Record(BaseModel):
    format: int = FORMAT_VERSION
    id: str
    owner: str | None  # a key's name, which no later key can have. `None` on a server with no keys

    def is_visible_to(self, caller: Caller) -> bool:
        """What was made before the first key would otherwise be nobody's."""
        return self.owner == caller.name or (self.owner is None and caller.role == "admin")


R = TypeVar("R", bound=Record)
T = TypeVar("T", FileObject, Batch)


class Records(Generic[R]):
    """A record's other files begin with its id. `prefix` is that of the ids, such as "file-"."""

    def __init__(self, folder: Path, kind: type[R], prefix: str) -> None:
        self.folder = folder
        self._prefix = prefix
        self._noun = prefix[:-1]
        with explained(f"use {folder}"):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            records = (_load(path, kind) for path in folder.glob(f"{prefix}*.json"))
            self._by_id = {record.id: record for record in records}
            for path in folder.glob(f"{prefix}*"):  # what a kill left half made or half removed
                if path.suffix == ".partial" or path.name.partition(".")[0] not in self._by_id:
                    path.unlink()

    def __iter__(self) -> Iterator[R]:
        return (self._by_id[id_] for id_ in sorted(self._by_id))

    def new_id(self) -> str:
        """Ids sort by age, so a page can follow one that has been deleted since."""
        return f"{self._prefix}{time.time_ns():016x}{secrets.token_hex(8)}"

    def get(self, id_: str) -> R | None:
        return self._by_id.get(id_)

    def find(self, caller: Caller, id_: str, param: str | None = None) -> R:
        record = self._by_id.get(id_)
        if record is None or not record.is_visible_to(caller):
            raise NotFoundError(
                f"This key has no {self._noun} {id_!r:.80}. It may have expired.",
                param=param,
                code=f"{self._noun}_not_found",
            )
        return record

    def check_room(self, owner: str | None) -> None:
        if sum(record.owner == owner for record in self._by_id.values()) >= MAX_RECORDS:
            raise InvalidRequestError(
                f"A key may keep {MAX_RECORDS} of these, and this has as many. Delete some files, "
                "or wait for old batches to expire.",
                code="quota_exceeded",
            )

    def page(self, items: Sequence[T], after: str | None, limit: int, order: str) -> Page[T]:
        if after is not None and not re.fullmatch(f"{self._prefix}[0-9a-f]{{32}}", after):
            problem = f"after: {after!r:.80} is not the id of a {self._noun}."
            raise InvalidRequestError(problem, param="after")
        if order == "asc":
            rest = [item for item in items if after is None or item.id > after]
        else:
            rest = [item for item in reversed(items) if after is None or item.id < after]
        data = rest[:limit]
        first, last = (data[0].id, data[-1].id) if data else (None, None)
        return Page(data=data, first_id=first, last_id=last, has_more=len(rest) > limit)

    async def save(self, record: R) -> None:
        async with replacing(self.folder / f"{record.id}.json") as file:
            file.write(record.model_dump_json().encode())
        self._by_id[record.id] = record

    def remove(self, record: R, *other_files: Path) -> None:
        with explained(f"remove {record.id}"):
            (self.folder / f"{record.id}.json").unlink(missing_ok=True)
            del self._by_id[record.id]
            for path in other_files:
                path.unlink(missing_ok=True)


def _load(path: Path, kind: type[R]) -> R:
    try:
        data = from_json(path.read_bytes())
        check_format(data["format"], FORMAT_VERSION, path)
        return kind.model_validate(data)
    except (ValueError, KeyError, TypeError):
        raise XinfError(
            f"{path} is damaged. Restore it, or remove it to go on without it."
        ) from None

"""Reads and checks a whole input before any work starts, and keeps its rows on disk.

The job then runs on that private copy, so the input may be a pipe, or be edited meanwhile.
"""

import io
import json
import pickle
import stat
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Self

from xinf.batch.disk import explained, paced
from xinf.batch.rows import BadDefaultError, Row, RowReader
from xinf.errors import ConflictError, InvalidRequestError
from xinf.protocol.batch import BatchProblem, Url

MAX_LINE_CHARS = 32 * 2**20  # the largest body that a server takes
MAX_PROBLEMS = 100
_PROBLEMS_SHOWN = 20


class InvalidRowsError(InvalidRequestError):
    """`problems` are the first of `count`. The message has a line for each of the first few."""

    def __init__(self, path: Path, problems: Sequence[BatchProblem], count: int) -> None:
        shown = [f"line {p.line}: {p.message}" if p.line else p.message for p in problems]
        del shown[_PROBLEMS_SHOWN:]
        shown += [f"and {count - len(shown)} more."] * (count > len(shown))
        title = f"{path} has {count} problem{'s' * (count > 1)}, so nothing was run:"
        super().__init__("\n".join([title, *shown]), code="invalid_rows")
        self.problems = list(problems)


class Input:
    """The copy is a file with no name in `scratch`, which goes with the process."""

    def __init__(self, path: Path, scratch: Path) -> None:
        self.path = path
        self.count = 0
        self.uses: dict[tuple[str, Url], int] = {}  # the first line that asks each model for each
        self._copying = f"copy the input into {scratch}"
        with explained(self._copying):
            self._copy = tempfile.TemporaryFile(dir=scratch)  # noqa: SIM115
        self._stamp: tuple[int, ...] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        with suppress(OSError):  # the last of a write that has already failed
            self._copy.close()

    def __iter__(self) -> Iterator[Row]:
        """One pass at a time."""
        with explained(self._copying):
            self._copy.seek(0)
            for _ in range(self.count):
                yield pickle.load(self._copy)

    @property
    def has_changed(self) -> bool:
        return _stamp(self.path) != self._stamp

    async def load(self, reader: RowReader, max_rows: int | None = None) -> None:
        self._stamp = _stamp(self.path)
        ids, problems, num_problems = _Ids(), list[BatchProblem](), 0
        async for number, line in paced(enumerate(_lines(self.path), start=1)):
            if line == "":
                continue
            try:
                if line is None:
                    raise InvalidRequestError(f"a row may have {MAX_LINE_CHARS} characters.")
                self._keep(ids.assign(reader.read(line), number), number)
            except BadDefaultError as error:
                raise InvalidRequestError(error.message, param=error.param) from None
            except InvalidRequestError as error:
                if (num_problems := num_problems + 1) <= MAX_PROBLEMS:
                    problems.append(problem_at(number, error.message, error.code, error.param))
            if max_rows and self.count + num_problems > max_rows:
                advice = f"a batch may have {max_rows} rows. Split the file."
                raise InvalidRowsError(self.path, [problem_at(number, advice, "too_many_tasks")], 1)
        if self.has_changed:
            raise ConflictError(f"{self.path} changed while it was read. Run the job again.")
        if not self.count and not problems:
            problems, num_problems = [problem_at(None, "It has no rows.", "empty_file")], 1
        if problems:
            raise InvalidRowsError(self.path, problems, num_problems)
        reader.refuse_unused_defaults()

    def _keep(self, row: Row, number: int) -> None:
        with explained(self._copying):
            pickle.dump(row, self._copy)
        self.uses.setdefault((row.model, row.url), number)
        self.count += 1


def problem_at(
    line: int | None, message: str, code: str | None, param: str | None = None
) -> BatchProblem:
    return BatchProblem(code=code or "invalid_request", message=message, param=param, line=line)


class _Ids:
    def __init__(self) -> None:
        self._lines: dict[str, int] = {}
        self._occurrences: Counter[str] = Counter()

    def assign(self, row: Row, number: int) -> Row:
        if row.id is None:
            self._occurrences[row.content] += 1
            row = replace(row, id=f"{row.content[:20]}-{self._occurrences[row.content]}")
        if (first := self._lines.setdefault(str(row.id), number)) != number:
            raise InvalidRequestError(
                f"{row.id_field}: {row.id!r:.80} is also the id on line {first}.",
                param=row.id_field,
                code="duplicate_custom_id",
            )
        return row


def _lines(path: Path) -> Iterator[str | None]:
    """Each line, stripped, or `None` for one that is too long. Bad bytes become lone surrogates."""
    with explained(f"read {path}"), path.open("rb") as file:
        encoding = json.detect_encoding(file.peek(4)[:4])
        errors = "surrogateescape" if encoding.startswith("utf-8") else "surrogatepass"
        with io.TextIOWrapper(file, encoding, errors) as text:
            read = partial(text.readline, MAX_LINE_CHARS + 1)
            try:
                for line in iter(read, ""):
                    if len(line) <= MAX_LINE_CHARS:
                        yield line.strip().lstrip("\ufeff")  # joined files have several marks
                        continue
                    while line and not line.endswith("\n"):
                        line = read()
                    yield None
            except UnicodeError:  # UTF-16 that ends inside a character, or is no text at all
                yield "\udc80"


def _stamp(path: Path) -> tuple[int, ...] | None:
    with suppress(OSError):
        if stat.S_ISREG((found := path.stat()).st_mode):
            return found.st_ino, found.st_size, found.st_mtime_ns
    return None

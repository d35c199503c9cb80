"""A job from one file into another, as `xinf batch` and the clients run it."""

import asyncio
import math
import os
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from xinf.batch.disk import draft_of, explained, paced, replacing, sync
from xinf.batch.inputs import Input, InvalidRowsError
from xinf.batch.journal import Journal
from xinf.batch.models import Service
from xinf.batch.results import Stored, inspect, lines_of
from xinf.batch.rows import Json, RowReader
from xinf.batch.runner import Job, Progress
from xinf.errors import ConflictError, InvalidRequestError

MAX_CONCURRENCY = 512


async def run_job(
    source: Path,
    output: Path,
    service: Service,
    defaults: Mapping[str, Any],
    concurrency: int,
    overwrite: bool,
    on_progress: Callable[[Json], object],
) -> Json:
    """Returns the summary that docs/batch.md describes."""
    if type(concurrency) is not int or not 1 <= concurrency <= MAX_CONCURRENCY:
        problem = f"concurrency: it should be from 1 to {MAX_CONCURRENCY}, not {concurrency!r}."
        raise InvalidRequestError(problem, param="concurrency")
    started, output = time.monotonic(), _checked_output(source, output)
    with ExitStack() as held, _as_public_errors():
        journal = held.enter_context(Journal(_beside(output, "journal")))
        rows = held.enter_context(Input(source, output.parent))
        await rows.load(RowReader(defaults))
        job = Job(rows, journal, service, lambda now: on_progress(_counts(now)))
        earlier = None if overwrite else _open_earlier(output, held)
        for place in (_results_in(earlier), journal.read()):
            async for stored in place:
                if stored.has_succeeded:
                    job.recall(stored)
        await job.identify()
        unwanted = await job.plan()

        await job.run(asyncio.Semaphore(concurrency))

        await _set_aside(unwanted, _beside(output, "replaced"))
        async with replacing(output) as file:
            async for _, _, result in job.outcomes():
                assert result is not None
                file.write(result.read())
        journal.remove()
        return _summary(job, time.monotonic() - started) | {
            "replaced": len(unwanted),
            "input_changed": rows.has_changed,
        }


def _beside(output: Path, suffix: str) -> Path:
    return output.with_name(f"{output.name}.{suffix}")


def _checked_output(source: Path, given: Path) -> Path:
    """Where a link leads, since a rename would replace the link itself."""
    output = Path(os.path.realpath(given))
    with explained(f"write {given}"):
        if given.exists() and not given.is_file():
            problem = f"The output {given} is a folder, a pipe or a device. Name a file."
            raise InvalidRequestError(problem, param="output_path")
    for own in (output, draft_of(output), _beside(output, "journal"), _beside(output, "replaced")):
        with suppress(OSError):
            if own.samefile(source):
                problem = f"The job would write over its input, {source}. Choose another output."
                raise InvalidRequestError(problem, param="output_path")
    return output


def _open_earlier(output: Path, held: ExitStack) -> BinaryIO | None:
    with explained(f"read {output}"), suppress(FileNotFoundError):
        return held.enter_context(output.open("rb"))
    return None


async def _results_in(output: BinaryIO | None) -> AsyncIterator[Stored]:
    if output is None:
        return
    async for number, (offset, line) in paced(enumerate(lines_of(output), start=1)):
        if stored := inspect(line, output, offset):
            yield stored
        elif line.strip():
            raise ConflictError(
                f"{output.name} exists, and its line {number} is not a result of xinf's. Choose "
                "another output, or replace this one with --overwrite.",
                param="output_path",
            )


async def _set_aside(unwanted: Sequence[Stored], path: Path) -> None:
    """A wrong input or a wrong flag must not cost the results that were there."""
    if not unwanted:
        return
    with explained(f"write {path}"):
        with path.open("a+b") as file:
            if file.tell() and os.pread(file.fileno(), 1, file.tell() - 1) != b"\n":
                file.write(b"\n")  # after a line that a kill tore
            async for stored in paced(unwanted):
                file.write(stored.read())
        await sync(path)


@contextmanager
def _as_public_errors() -> Iterator[None]:
    try:
        yield
    except InvalidRowsError as error:
        raise InvalidRequestError(error.message, code=error.code) from None


def _counts(progress: Progress) -> Json:
    names = "total", "succeeded", "failed", "reused", "waiting"
    return {name: getattr(progress, name) for name in names}


def _summary(job: Job, seconds: float) -> Json:
    counts, ordered = _counts(job.progress), sorted(job.latencies)
    del counts["waiting"]
    ranks = {f"p{share}": math.ceil(len(ordered) * share / 100) for share in (50, 90, 99)}
    return counts | {
        "prompt_tokens": job.progress.tokens.prompt,
        "completion_tokens": job.progress.tokens.completion,
        "seconds": seconds,
        "latency": {name: ordered[rank - 1] for name, rank in ranks.items()} if ordered else None,
    }

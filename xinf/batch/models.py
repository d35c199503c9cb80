"""A job's view of the models: who they are, and which refusals pass."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from xinf.batch.inputs import MAX_PROBLEMS, Input, InvalidRowsError, problem_at
from xinf.batch.rows import EMBEDDINGS, Json, Row, digest
from xinf.errors import (
    AuthenticationError,
    ConflictError,
    InvalidRequestError,
    NotFoundError,
    OverloadedError,
    PermissionDeniedError,
    UnavailableError,
    XinfError,
)

QUOTA_EXCEEDED = "quota_exceeded"
UNREACHABLE_SECONDS = 300  # for which a job waits for a server that it has lost

_UNREACHABLE = "server_unreachable"
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.1, 3.0
_TRUST_SECONDS = 2  # for which a model is taken to be the one that it was
# Not what a relaunch, a move, a restart or another adapter changes.
_IDENTITY = "fingerprint model_name model_engine model_format quantization parent".split()

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Service:
    """Each returns the JSON of a reply, or raises the server's error."""

    describe: Callable[[str], Awaitable[Json]]
    send: Callable[[Row], Awaitable[Json]]


def ends_job(error: XinfError) -> bool:
    """Whether the rows that are left would all fail in the same way."""
    codes = ("model_not_found", "model_failed", "model_changed", QUOTA_EXCEEDED, _UNREACHABLE)
    return isinstance(error, AuthenticationError | PermissionDeniedError) or error.code in codes


class Models:
    """`on_wait` hears of each refusal that is waited out."""

    def __init__(self, service: Service, on_wait: Callable[[XinfError], None]) -> None:
        self._service = service
        self._on_wait = on_wait
        self._trusted_until: dict[str, float] = {}
        self._has_answered = False

    async def identify(self, rows: Input) -> Mapping[str, str]:
        """Each model's identity, once all of them are known to suit their rows."""
        identities, problems = {}, []
        for (uid, url), line in rows.uses.items():
            try:
                description = await self._persist(partial(self._describe, uid))
                kind = description.get("model_type")
                if kind not in (None, "embedding" if url == EMBEDDINGS else "LLM"):
                    problem = f"{uid!r} has the type {kind}, and cannot answer at {url}."
                    raise InvalidRequestError(problem, code="wrong_model_type")
                identities[uid] = await self._persist(partial(self._identity, uid))
            except (InvalidRequestError, NotFoundError) as error:
                problems.append(problem_at(line, error.message, error.code, "body.model"))
                if len(problems) == MAX_PROBLEMS:
                    break
        if problems:
            raise InvalidRowsError(rows.path, problems, len(problems))
        return identities

    async def ask(self, row: Row, identity: str) -> tuple[Json, float]:
        """The reply, and the seconds that the attempt which got it took."""

        async def attempt() -> tuple[Json, float]:
            await self._confirm(row.model, identity)
            started = time.monotonic()
            return await self._service.send(row), time.monotonic() - started

        return await self._persist(attempt)

    async def _confirm(self, uid: str, identity: str) -> None:
        """A relaunch in the middle of a job must not pass its answers off as the old model's."""
        if time.monotonic() < self._trusted_until.get(uid, 0):
            return
        if await self._identity(uid) != identity:
            raise ConflictError(
                f"{uid!r} is no longer the model that the job began with.", code="model_changed"
            )
        self._trusted_until[uid] = time.monotonic() + _TRUST_SECONDS

    async def _identity(self, uid: str) -> str:
        def facts(description: Json) -> Json:
            return {name: description[name] for name in _IDENTITY if description.get(name)}

        own = await self._describe(uid)
        if not (parent := own.get("parent")):
            return digest([facts(own)])
        return digest([facts(own), own.get("adapters"), facts(await self._describe(parent))])

    async def _describe(self, uid: str) -> Json:
        description = await self._service.describe(uid)
        if "model_name" not in description:  # some other route under /v1/models has answered
            raise NotFoundError(f"No model {uid!r} is running.", code="model_not_found")
        return description

    async def _persist(self, attempt: Callable[[], Awaitable[T]]) -> T:
        pause, last_heard = _FIRST_PAUSE_SECONDS, None
        while True:
            try:
                result = await attempt()
            except (OverloadedError, UnavailableError) as error:
                if error.code != _UNREACHABLE or last_heard is None:
                    last_heard = time.monotonic()
                if error.code == _UNREACHABLE:
                    is_lost = time.monotonic() - last_heard >= UNREACHABLE_SECONDS
                    if is_lost or not self._has_answered:
                        raise
                elif ends_job(error):
                    raise
                if isinstance(error, UnavailableError):
                    self._trusted_until.clear()
                self._on_wait(error)
            else:
                self._has_answered = True
                return result
            await asyncio.sleep(pause * random.uniform(0.5, 1))
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

"""Applying a stack. It runs in the server, so a client that leaves never stops it half way."""

import asyncio
import json
import logging
from collections.abc import AsyncIterator, Coroutine, Iterator
from contextlib import contextmanager

from fastapi import APIRouter
from starlette.responses import StreamingResponse

from xinf.api.replies import STREAM_HEADERS
from xinf.api.routing import Cluster, GuardedRoute
from xinf.cluster.stack import apply, plan
from xinf.cluster.supervisor import Supervisor
from xinf.errors import XinfError
from xinf.protocol.stack import StackRequest, Step

logger = logging.getLogger(__name__)

router = APIRouter(route_class=GuardedRoute)

_applying: set[asyncio.Task[None]] = set()  # the event loop holds its tasks only weakly


@router.post("/v1/stack", responses={200: {"content": {"text/event-stream": {}}}})
async def apply_stack(body: StackRequest, cluster: Cluster) -> StreamingResponse:
    """Launch, scale and relaunch what differs from these models, with an event for each step."""
    plan(cluster.supervisor, body)  # so that a mistake is a 400, and not an event
    steps: asyncio.Queue[Step | None] = asyncio.Queue()

    def report(step: Step) -> None:
        steps.put_nowait(step)
        if not body.dry_run:
            _log(step)

    task = _start(apply(cluster.supervisor, body, report, is_strict=True))
    task.add_done_callback(lambda _: steps.put_nowait(None))
    return StreamingResponse(_events(steps, task), headers=STREAM_HEADERS)


@contextmanager
def stacks(supervisor: Supervisor, first: StackRequest | None) -> Iterator[None]:
    """Spans the server's life. A mistake in the stack that it starts with is raised at once."""
    if first is not None:
        plan(supervisor, first)
        _start(_apply_first(supervisor, first))
    try:
        yield
    finally:
        for task in _applying:
            task.cancel()


def _start(work: Coroutine[None, None, None]) -> asyncio.Task[None]:
    task = asyncio.create_task(work)
    _applying.add(task)
    task.add_done_callback(_applying.discard)
    return task


async def _apply_first(supervisor: Supervisor, stack: StackRequest) -> None:
    """It waits for a worker, and reports only to the log."""
    while not supervisor.controller.fleet.reports():
        await supervisor.controller.next_pass()
    failed = []

    def report(step: Step) -> None:
        _log(step)
        if step.outcome == "failed":
            failed.append(step.model_uid)

    try:
        await apply(supervisor, stack, report, is_strict=False)
    except XinfError as error:
        logger.error("The stack was not applied: %s", error)
    else:
        logger.info("The stack is applied%s", f", except for {', '.join(failed)}" if failed else "")


async def _events(
    steps: asyncio.Queue[Step | None], task: asyncio.Task[None]
) -> AsyncIterator[str]:
    while step := await steps.get():
        yield f"data: {step.model_dump_json()}\n\n"
    try:
        if task.cancelled():
            raise XinfError("The server was stopped before the whole stack was applied.")
        task.result()
    except XinfError as error:
        yield f"data: {json.dumps(error.to_body())}\n\n"
    else:
        yield "data: [DONE]\n\n"


def _log(step: Step) -> None:
    logger.log(logging.ERROR if step.outcome == "failed" else logging.INFO, "Stack: %s", step)

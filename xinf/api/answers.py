"""Has a model answer a task, keeps account of it, and stops it if the client leaves."""

import asyncio
from contextlib import suppress
from typing import TypeVar

from starlette.requests import Request

from xinf.api.ledger import Entry
from xinf.api.routing import state_of
from xinf.cluster.gateway import Gateway
from xinf.errors import ConflictError, InvalidRequestError, XinfError
from xinf.model.llm.generation import Ending
from xinf.model.tasks import Answer, Task

R = TypeVar("R")


async def answer(
    request: Request,
    uid: str,
    task: Task[R],
    name: str | None = None,
    replica_id: str | None = None,
) -> R:
    """Call it once the body has been read. `name` is the caller's own `request_id`."""
    server = state_of(request.scope)
    entry = Entry(task.id, name, uid, request.scope["user"])
    watching = asyncio.create_task(_abort_on_disconnect(request, server.gateway, entry))
    try:
        with server.ledger.open(entry):
            admitted = await server.gateway.generate(uid, task, name, replica_id)
            try:
                ending = await admitted.wait()
            except XinfError as error:
                if not isinstance(error, InvalidRequestError):
                    server.ledger.count(entry, Ending("error"))
                raise
            finally:
                admitted.close()
    finally:
        watching.cancel()
    server.ledger.count(entry, ending)
    if not isinstance(ending, Answer) or ending.reason == "abort":
        raise ConflictError("The request was aborted before its answer was ready.", code="aborted")
    result: R = ending.result
    return result


async def _abort_on_disconnect(request: Request, gateway: Gateway, entry: Entry) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass
    with suppress(XinfError):
        await gateway.abort(entry.uid, entry.id)

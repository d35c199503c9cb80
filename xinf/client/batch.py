"""Runs a batch job against a server, for both clients. It loads on the first job."""

import asyncio
import json
import os
from collections.abc import Callable, Coroutine, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from xinf.batch.local import run_job
from xinf.batch.models import Service
from xinf.batch.rows import Row
from xinf.client.async_transport import AsyncTransport
from xinf.client.calls import Call, Json, given, path
from xinf.client.credential import Credential
from xinf.client.endpoint import Endpoint
from xinf.errors import InvalidRequestError


async def run(
    base_url: str,
    credential: Credential,
    input_path: str | os.PathLike[str],
    output_path: str | os.PathLike[str],
    model_uid: str | None,
    generate_config: Mapping[str, Any] | None,
    concurrency: int,
    overwrite: bool,
    on_progress: Callable[[Json], object] | None,
) -> Json:
    defaults = given(generate_config or {}) | given({"model": model_uid})
    try:
        defaults = json.loads(json.dumps(defaults, allow_nan=False))  # a tuple becomes a list
    except (TypeError, ValueError) as error:
        problem = f"generate_config cannot be sent as JSON: {error}."
        raise InvalidRequestError(problem, param="generate_config") from None
    transport = AsyncTransport(Endpoint.parse(base_url), credential)

    async def describe(uid: str) -> Any:
        return await transport.send(Call("GET", path("/v1/models/{}", uid), dict))

    async def send(row: Row) -> Any:
        return await transport.send(Call("POST", row.url, dict, row.body, timeout_s=None))

    try:
        return await run_job(
            Path(input_path),
            Path(output_path),
            Service(describe, send),
            defaults,
            concurrency,
            overwrite,
            on_progress or (lambda _: None),
        )
    finally:
        await transport.close()


def wait_for(job: Coroutine[Any, Any, Json]) -> Json:
    """On a thread of its own, since a notebook's already has a loop. Ctrl-C cancels it."""
    loop = asyncio.new_event_loop()
    task = loop.create_task(job)

    def drive() -> Json:
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            return runner.get_loop().run_until_complete(task)

    with ThreadPoolExecutor(1) as thread:
        try:
            return thread.submit(drive).result()
        finally:
            if not task.done():
                loop.call_soon_threadsafe(task.cancel)

"""An outside engine in the test's own process, with no server around it."""

import asyncio
from contextlib import contextmanager
from unittest import mock

from xinf.engine.request import Output
from xinf.model.memory import Grant
from xinf.model.spec import ModelSpec


@contextmanager
def loaded(backend, path):
    with mock.patch("xinf.model.llm.outside.backend._exit_after"):  # it would end pytest
        engine = backend.load(ModelSpec("model", path), path, path.parent, Grant("cpu", 2**30))
        try:
            yield engine
        finally:
            engine.child.kill()


def generate(engine, request):
    """All of a request's outputs as one."""

    async def run():
        batches, outputs = asyncio.Queue(), []
        engine.start(batches.put_nowait)
        engine.submit(request)
        while not (outputs and outputs[-1].finish_reason):
            outputs += await batches.get()
        return Output(
            request.id,
            tuple(token for output in outputs for token in output.token_ids),
            outputs[-1].finish_reason,
            error=outputs[-1].error,
            scores=tuple(score for output in outputs for score in output.scores),
        )

    return asyncio.run(run())

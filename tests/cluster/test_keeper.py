import asyncio
from contextlib import suppress

import pytest

from xinf.cluster import keeper
from xinf.cluster.hardware import Hardware
from xinf.cluster.state import Assignment, Choice, Launch
from xinf.model.spec import ModelSpec

pytestmark = pytest.mark.anyio


async def test_a_stop_that_the_download_swallows_still_starts_no_process(tmp_path, monkeypatch):
    async def fetch(source, on_progress, shard):
        with suppress(asyncio.CancelledError):
            await asyncio.Future()
        return source

    monkeypatch.setenv("XINF_HOME", str(tmp_path))
    monkeypatch.setattr(keeper, "fetch", fetch)
    launch = Launch("id", "m", ModelSpec("m", tmp_path), 0, choice=Choice(None, ""))
    kept = keeper.Keeper(Assignment("r", launch, (), 1, 1), None, Hardware(), lambda: None)
    await asyncio.sleep(0)
    kept.stop(drain_seconds=0)
    await asyncio.wait([kept.task])
    assert (kept.task.cancelled(), kept.status.stage) == (True, "pending")

"""The bounds on the folder of uploads."""

import asyncio
import os

import pytest

from xinf.errors import NotFoundError, OverloadedError
from xinf.web.playground.uploads import Uploads

MIB = 2**20


def test_old_uploads_and_then_the_least_recent_make_room_for_a_new_one():
    uploads = Uploads(max_bytes=3 * MIB, max_seconds=1000)

    def keep(name, age):
        path = uploads.folder / name
        path.write_bytes(bytes(MIB))
        os.utime(path, (then := path.stat().st_mtime - age, then))
        return path

    async def receive(num_bytes):
        async with uploads.room_for(num_bytes):
            with pytest.raises(OverloadedError):
                await uploads.room_for(3 * MIB).__aenter__()
        return {path.name for path in uploads.folder.iterdir()}

    expired, _ = keep("expired", 2000), keep("recent", 100)
    assert asyncio.run(receive(1)) == {"recent"}
    with pytest.raises(NotFoundError):
        uploads.find(expired)
    keep("older", 200)
    assert asyncio.run(receive(2 * MIB)) == {"recent"}

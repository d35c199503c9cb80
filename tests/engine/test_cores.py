import subprocess
import sys
from contextlib import contextmanager

from tests.engine.test_scheduler import IntegerModel, make_scheduler
from xinf.engine.cores import CoreShare, SharingExecutor
from xinf.engine.request import Request

NEIGHBOUR = """
import sys
from xinf.engine.cores import CoreShare
print(CoreShare(8, sys.argv[1]).claim(), flush=True)
input()
"""


@contextmanager
def busy_neighbour(path):
    """Yields the cores that it got. It ends by kill -9, without giving them back."""
    command = [sys.executable, "-c", NEIGHBOUR, path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            yield int(process.stdout.readline())
        finally:
            process.kill()


def test_busy_processes_divide_the_cores_and_a_dead_one_keeps_none(tmp_path):
    path = tmp_path / "cores"
    share = CoreShare(8, path)
    assert share.claim() == 8
    with busy_neighbour(path) as second:
        assert (share.claim(), second) == (4, 4)
        with busy_neighbour(path) as third:
            assert (share.claim(), third) == (3, 2)
    assert share.claim() == 8


def test_an_engine_uses_its_share_and_gives_it_up_when_idle(tmp_path):
    path, threads, scheduler = tmp_path / "cores", [], make_scheduler()
    executor = SharingExecutor(IntegerModel(), CoreShare(8, path), threads.append)
    scheduler.add(Request("a", (1, 2), max_tokens=3))
    with busy_neighbour(path):
        while step := scheduler.schedule():
            scheduler.complete(step, executor(step))
    assert set(threads) == {4}
    with busy_neighbour(path) as cores:
        assert cores == 8

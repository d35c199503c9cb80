import os
from collections import Counter

import pytest

from tests.servers import SMOL, Server

# Threads would spin against the other test processes. Tests of threading ask for their own.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """So that the processes end together: the longest test first, and the quickest files last."""
    sizes = Counter(item.path for item in items)

    def place(item):
        is_quick = item.nodeid.startswith("tests/model/")
        return item.path.name != "test_cuda.py", is_quick, -sizes[item.path]

    items.sort(key=place)


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """One server for the whole run. A test terminates whatever it launches on it."""
    with Server(tmp_path_factory.mktemp("home")) as running:
        yield running


@pytest.fixture(scope="session")
def smol(server):
    """The same server, with SmolLM2 ready under the uid "smol"."""
    server.launch(SMOL, model_uid="smol", context_length=2048)
    return server

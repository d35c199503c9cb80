import os

import pytest

from tests.engine.tiny_models import save_tiny_model
from tests.servers import SHARED_CACHE
from xinf.model.llm.transformers.verdicts import code_version

# Tests import the kernels before any engine is loaded, which is what normally sets this.
os.environ.setdefault("NUMBA_CACHE_DIR", str(SHARED_CACHE / "kernels" / code_version()))


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    return save_tiny_model("llama", tmp_path_factory.mktemp("llama"))

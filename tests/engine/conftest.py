import pytest
import torch

from tests.cache import SHARED_CACHE
from tests.engine.tiny_models import save_tiny_model
from xinf.model.llm.transformers.compiled import kernels_folder
from xinf.model.llm.transformers.kernels.cpu.jit import keep_compiled_code_in

# Tests also run kernels without loading an engine, which is what normally does this.
keep_compiled_code_in(kernels_folder(SHARED_CACHE))


@pytest.fixture(autouse=True)
def one_thread():
    """More would spin against the other test process. Tests of threading ask for their own."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    return save_tiny_model("llama", tmp_path_factory.mktemp("llama"))

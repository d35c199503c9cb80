"""The engines under test. XINF_TEST_ENGINES chooses among them, as in `vLLM,SGLang`."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field

from benchmarks.weights import checkpoint, gguf_of
from tests.servers import SMOL


def smol_gguf():
    return gguf_of(checkpoint(SMOL))


@dataclass(frozen=True)
class Engine:
    name: str
    model: Callable[[], object] = lambda: SMOL
    options: dict = field(default_factory=dict)
    has_child: bool = True
    tolerance: float = 0.01  # of a logprob, against stock transformers in float32
    refuses: tuple[str, ...] = ()  # keys of `OPTIONAL` in test_contract.py
    penalizes_prompt: bool = True  # with repetition_penalty
    route: str = ""  # on which its child generates
    unlocking_option: str = "api_key"


ENGINES = (
    Engine("Transformers", has_child=False),
    Engine(
        "llama.cpp",
        smol_gguf,
        {"n_threads": 1},  # more would spin while the other test process has the cores
        tolerance=0.1,  # its activations and KV cache are float16
        refuses=("prompt logprobs", "two penalties"),
        route="/completion",
        unlocking_option="api_keys",
    ),
    Engine("vLLM", options={"dtype": "float32"}, route="/v1/completions"),
    Engine(
        "SGLang",
        options={"dtype": "float32"},
        refuses=("seed", "large penalty", "biased logprobs"),
        penalizes_prompt=False,
        route="/generate",
    ),
)


def chosen_engines():
    by_name = {engine.name.lower(): engine for engine in ENGINES}
    names = os.environ.get("XINF_TEST_ENGINES", "Transformers,llama.cpp")
    return [by_name[name.strip().lower()] for name in names.split(",")]

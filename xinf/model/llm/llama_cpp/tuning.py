"""The fields of llama.cpp's `CommonParams` that a launch may set.

It is a list of what is allowed, because other fields serve files, run tools or drop the key.
"""

import os
from collections.abc import Mapping
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal

import psutil
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from xinf.errors import InvalidRequestError
from xinf.model.llm.outside.options import Count
from xinf.protocol.body import explain

_Amount = Annotated[int, Field(ge=0, lt=2**31)]
_AmountOrAuto = Annotated[int, Field(ge=-2, lt=2**31)]
_Threads = Annotated[int, Field(gt=0, le=512)]
_Share = Annotated[float, Field(ge=0)]
_CacheType = Literal["f32", "f16", "bf16", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl"]


class Tuning(BaseModel):
    """`None` leaves llama.cpp's default."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    n_threads: _Threads | None = None
    n_threads_batch: _Threads | None = None
    n_batch: Count | None = None
    n_ubatch: Count | None = None
    numa: Literal["disabled", "distribute", "isolate", "numactl"] | None = None
    load_mode: Literal["auto", "none", "mmap", "mlock", "mmap_mlock", "direct_io"] | None = None
    check_tensors: bool | None = None
    verbosity: _Amount | None = None

    n_gpu_layers: _AmountOrAuto | None = None
    main_gpu: _Amount | None = None
    split_mode: Literal["none", "layer", "row", "tensor"] | None = None
    tensor_split: Annotated[list[_Share], Field(max_length=128)] | None = None
    tensor_buft_overrides: str | None = None
    fit_params: bool | None = None
    no_kv_offload: bool | None = None
    no_op_offload: bool | None = None

    flash_attn_type: Literal["auto", "enabled", "disabled"] | None = None
    cache_type_k: _CacheType = "f16"
    cache_type_v: _CacheType = "f16"
    cache_ram_mib: _Amount = 0  # for prompts that have left their slot. Its own default is 8 GiB
    n_cache_reuse: _Amount | None = None
    n_ctx_checkpoints: _Amount | None = None
    slot_prompt_similarity: _Share | None = None
    swa_full: bool | None = None

    multimodal_projector: str | None = Field(default=None, exclude=True)  # Xinference's name
    mmproj_use_gpu: bool | None = None
    image_min_tokens: Count | None = None
    image_max_tokens: Count | None = None

    rope_scaling_type: Literal["none", "linear", "yarn", "longrope"] | None = None
    rope_freq_base: float | None = None
    rope_freq_scale: float | None = None
    yarn_orig_ctx: _Amount | None = None
    yarn_ext_factor: float | None = None
    yarn_attn_factor: float | None = None
    yarn_beta_fast: float | None = None
    yarn_beta_slow: float | None = None

    @classmethod
    def parse(cls, extra: Mapping[str, Any]) -> "Tuning":
        for name in extra:
            if name not in cls.model_fields:
                near = get_close_matches(name, cls.model_fields, n=1)
                raise InvalidRequestError(
                    f"{name}: not an option that a launch can give llama.cpp. "
                    f"Choose from {', '.join(near or cls.model_fields)}.",
                    param=name,
                    code="unknown_parameter",
                )
        given = dict(extra)
        if isinstance(shares := given.get("tensor_split"), str | int | float):
            given["tensor_split"] = str(shares).split(",")  # as llama.cpp's own flag has it
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            raise explain(error.errors()[0]) from None

    @property
    def bytes_per_kv_value(self) -> int:
        """Rounded up."""
        sizes = {"f32": 4, "f16": 2, "bf16": 2, "q8_0": 1.0625}
        return -int(-(sizes.get(self.cache_type_k, 1) + sizes.get(self.cache_type_v, 1)) // 2)

    def as_params(self) -> dict[str, Any]:
        params = self.model_dump(exclude_none=True, exclude={"n_threads", "n_threads_batch"})
        threads = self.n_threads or _usable_cores()
        return params | {
            "cpuparams.n_threads": threads,
            "cpuparams_batch.n_threads": self.n_threads_batch or threads,
        }


def _usable_cores() -> int:
    """llama.cpp would count the host's, and more threads than ours spin against each other."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    with suppress(OSError, ValueError):
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        limits.append(quota // period)
    with suppress(KeyError, ValueError):
        limits.append(int(os.environ["OMP_NUM_THREADS"]))
    return max(min(limits), 1)

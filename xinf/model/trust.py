"""Whether a launch may run code of its own here. The operator decides, not the caller."""

from collections.abc import Iterable

from xinf import settings
from xinf.errors import InvalidRequestError
from xinf.model.backends import Backend

_HOW_TO_ALLOW = (
    "and this server does not allow that. Its operator can, by starting the server and its "
    "workers with XINF_ALLOW_REMOTE_CODE=1."
)

# Whole names, since every library's prefix has a variable that loads a plugin or a file.
_TUNING_VARIABLES = frozenset(
    """
    OMP_NUM_THREADS MKL_NUM_THREADS OPENBLAS_NUM_THREADS NUMBA_NUM_THREADS TOKENIZERS_PARALLELISM
    CUDA_LAUNCH_BLOCKING CUDA_DEVICE_MAX_CONNECTIONS PYTORCH_ALLOC_CONF PYTORCH_CUDA_ALLOC_CONF
    PYTORCH_ENABLE_MPS_FALLBACK TRANSFORMERS_VERBOSITY GGML_CUDA_ENABLE_UNIFIED_MEMORY
    GLOO_SOCKET_IFNAME NCCL_SOCKET_IFNAME NCCL_DEBUG NCCL_CUMEM_ENABLE NCCL_P2P_DISABLE
    NCCL_P2P_LEVEL NCCL_SHM_DISABLE NCCL_IB_DISABLE NCCL_IB_HCA NCCL_IB_GID_INDEX
    VLLM_ATTENTION_BACKEND VLLM_ALLOW_LONG_MAX_MODEL_LEN VLLM_CPU_KVCACHE_SPACE
    VLLM_CPU_OMP_THREADS_BIND VLLM_LOGGING_LEVEL VLLM_USE_DEEP_GEMM VLLM_USE_FLASHINFER_SAMPLER
    VLLM_USE_V1 SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN SGLANG_ENABLE_JIT_DEEPGEMM
    """.split()
)
_DOWNLOADS = "downloads are the worker's, so set it there"
_RESERVED = {  # by prefix
    "CUDA_VISIBLE_DEVICES": "use gpu_idx",
    "XINF_": "it is the operator's to set",
    "XOSCAR_": "it is the operator's to set",
    "HF_TOKEN": _DOWNLOADS,
    "HF_ENDPOINT": _DOWNLOADS,
}


def check_remote_code(backend: Backend) -> None:
    """Asked at the launch, and again at each load: on another host, or after a restart."""
    if backend.trust_remote_code and not settings.allows_remote_code():
        raise InvalidRequestError(
            f"trust_remote_code would run the model's own Python files, {_HOW_TO_ALLOW}",
            param="trust_remote_code",
            code="remote_code_not_allowed",
        )


def check_variables(names: Iterable[str]) -> None:
    """The same for a launch's `envs`, where one such as LD_PRELOAD is as good as a program."""
    for name in names:
        for prefix, advice in _RESERVED.items():
            if name.startswith(prefix):
                raise InvalidRequestError(
                    f"envs: a launch cannot set {name}: {advice}.", param="envs"
                )
        if name not in _TUNING_VARIABLES and not settings.allows_remote_code():
            raise InvalidRequestError(
                f"envs: {name} is not among the variables that are known only to tune an engine. "
                f"Others can make its process run any code, {_HOW_TO_ALLOW}",
                param="envs",
                code="remote_code_not_allowed",
            )

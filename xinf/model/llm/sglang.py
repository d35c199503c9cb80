"""SGLang, through its native /generate route."""

import json
import os
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from xinf.engine.engine import EngineInfo
from xinf.engine.request import Request, TokenScore
from xinf.errors import LaunchError
from xinf.model.backends import register_backend
from xinf.model.environments import Environment
from xinf.model.llm.outside import sglang_plugin
from xinf.model.llm.outside.address import HOST
from xinf.model.llm.outside.backend import Plan
from xinf.model.llm.outside.child import Child, Command
from xinf.model.llm.outside.dialect import Dialect, Progress, Reader, refusal
from xinf.model.llm.outside.events import EngineError
from xinf.model.llm.outside.isolated import (
    COMMON_ALIASES,
    IsolatedBackend,
    count_devices,
    is_greedy,
    own_address,
    sampling_fields,
    unless_set,
)
from xinf.model.llm.outside.options import as_flags
from xinf.model.llm.outside.vision import Illustrated, StockVision
from xinf.model.memory import Architecture

_MARGIN = 5  # tokens at the end of its context that no prompt may use
_SPARE_TOKENS = 256  # the margin, and the pages that it rounds off or keeps for itself
_MAX_REPETITION_PENALTY = 2
_LEAST_LOGPROB = -9999.0  # JSON has no infinity, so it sends null

_LISTENING = """host port grpc_mode grpc_port api_key admin_api_key fastapi_root_path config
    ssl_keyfile ssl_certfile enable_http2 sidecar kv_events_config load_publish_endpoint use_ray
    otlp_traces_endpoint disaggregation_mode encoder_only dist_init_addr nccl_init_addr nnodes
    node_rank base_gpu_id gpu_id_step device"""
_FILES_AND_CODE = """model_path tokenizer_path revision download_dir lora_paths trust_remote_code
    file_storage_path crash_dump_folder export_metrics_to_file_dir debug_tensor_dump_output_folder
    log_requests_target delete_ckpt_after_loading custom_weight_loader forward_hooks tool_server
    enable_custom_logit_processor allow_local_media_files"""
_ANSWERS = """served_model_name context_length max_running_requests max_total_tokens is_embedding
    skip_tokenizer_init incremental_streaming_output allow_auto_truncate grammar_backend
    sampling_defaults preferred_sampling_params chat_template tool_call_parser reasoning_parser"""

# Without its kernels it runs on plain PyTorch. Its own model classes would import vLLM's.
_WITHOUT_KERNELS = {
    "attention_backend": "torch_native",
    "model_impl": "transformers",
    "disable_overlap_schedule": True,
}


@register_backend
class SGLangBackend(IsolatedBackend):
    name = "SGLang"
    priority = 10
    cpu_priority = -20
    package = "sglang"
    bnb_package = "bitsandbytes"
    gpu_packages = tuple(
        """cuda-python flashinfer-python humming-kernels modelscope nvidia-cutlass-dsl nvidia-mathdx
        nvshmem4py-cu13 py-spy quack-kernels sgl-deep-ep sgl-deep-gemm sgl-deepseek-recipe sgl-fa3
        sgl-flash-mla sglang-kernel tilelang tml-renderers torch-memory-saver""".split()
    )
    aliases: ClassVar[Mapping[str, str]] = {
        **COMMON_ALIASES,
        "max_total_tokens": "kv_cache_tokens",
        "max_num_batched_tokens": "chunked_prefill_size",
    }
    reserved = frozenset(f"{_LISTENING} {_FILES_AND_CODE} {_ANSWERS}".split())

    @classmethod
    def device_kind(cls, environment: Environment) -> str:
        return "cuda" if environment.version("sglang-kernel") else "cpu"

    def own_command(self, plan: Plan) -> Command:
        grant, address, extra = plan.grant, plan.address, dict(self.extra)
        secrets = address.folder / "secrets.yaml"
        secrets.write_text(json.dumps({"api-key": address.key}))
        flags = {
            "model_path": str(plan.path),
            "host": HOST,
            "port": address.port,
            "device": grant.device_kind,
            "context_length": plan.context_length + _MARGIN,
            "max_running_requests": self.options.max_num_seqs,
            # Not --mem-fraction-static, which is a share of whatever happens to be free.
            "max_total_tokens": plan.kv_tokens + _SPARE_TOKENS,
            "disable_radix_cache": extra.pop("enable_prefix_caching", True) is False,
            "sampling_defaults": "openai",  # the request's settings alone, and none of the model's
            "grammar_backend": "llguidance",
            "incremental_streaming_output": True,
            "sleep_on_idle": True,
            "log_level_http": "warning",
            **self.common_flags(plan, widest_tensor_split=count_devices(grant)),
        }
        env = {
            "SGLANG_HOST_IP": own_address(grant),
            "SGLANG_RETURN_ORIGINAL_LOGPROB": "1",  # before the temperature
        }
        if adapters := self.read_adapters():
            if grant.device_kind == "cpu":  # its LoRA layers pin memory, which takes CUDA
                raise LaunchError(
                    "SGLang needs a GPU for LoRA adapters. Leave --lora-modules out, or launch "
                    "the model on another engine."
                )
            modules = [json.dumps({"lora_name": a.label, "lora_path": a.path}) for a in adapters]
            flags |= {"enable_lora": True, "lora_paths": modules}
        if plan.context_length <= (Architecture.from_config(plan.config).context_length or 0):
            # Only the margin passes the model's own limit, and xinf sends no token into it.
            env["SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN"] = "1"
        if node := grant.node:
            head = f"[{node.head_host}]" if ":" in node.head_host else node.head_host
            flags |= {"nnodes": node.count, "node_rank": node.rank}
            flags["dist_init_addr"] = f"{head}:{node.head_port}"
        else:  # torch's TCP store listens on every interface, whatever address it is given
            env["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{address.folder}/rendezvous"
        if grant.device_kind == "cpu":
            flags |= _WITHOUT_KERNELS
            env |= _cpu_variables(count_devices(grant))
            env |= sglang_plugin.install_in(address.folder / "plugin")
        launch = [
            *self.environment.module_command("sglang.launch_server"),
            "--config",
            str(secrets),
        ]
        return Command([*launch, *as_flags(flags | extra, false_prefix=None)], env)

    def dialect(self, plan: Plan, child: Child) -> Dialect:
        # It shortens the context by itself if its KV cache came out smaller than was asked.
        room = child.call("/server_info")["max_req_input_len"] + 1
        if room < (self.options.context_length or 0):
            raise LaunchError(
                f"SGLang has room for a context of {room} tokens, not {plan.context_length}. "
                "Lower --context-length, or raise --mem-fraction-static."
            )
        has_kernels = self.device_kind(self.environment) != "cpu"
        sees = child.call("/model_info")["has_image_understanding"]
        vision = SGLangVision(child, plan.path, self.trust_remote_code) if sees else None
        return SGLangDialect(self.describe(plan, room, vision), self.adapter_labels(), has_kernels)


def _cpu_variables(ranks: int) -> dict[str, str]:
    defaults = {"TORCHDYNAMO_DISABLE": "1"}  # the first grammar would need a C++ compiler
    if ranks > 1:
        defaults["SGLANG_NCCL_SO_PATH"] = os.devnull  # it uses NCCL if it can load it, GPU or not
        # Unless it is told their cores, it wants a NUMA node on this host for each rank.
        cores = f"0-{(os.cpu_count() or 1) - 1}"
        defaults["SGLANG_CPU_OMP_THREADS_BIND"] = "|".join([cores] * ranks)
    return unless_set(defaults)


class SGLangVision(StockVision):
    def expand(self, prompt: Illustrated) -> Sequence[int]:
        """It has no route that only counts images. The request proper finds this prefill cached."""
        one_token = {"sampling_params": {"max_new_tokens": 1}, "return_prompt_token_ids": True}
        reply = self._child.call("/generate", _with_images(prompt) | one_token)
        tokens: list[int] = reply["prompt_token_ids"]
        return tokens


def _with_images(prompt: Illustrated) -> dict[str, Any]:
    return {"text": prompt.text, "image_data": prompt.urls}


class SGLangDialect(Dialect):
    route = "/generate"

    def __init__(
        self, info: EngineInfo, adapter_labels: Mapping[str, str], has_kernels: bool
    ) -> None:
        super().__init__(info)
        self._adapter_labels = adapter_labels
        self._has_kernels = has_kernels

    def body(self, request: Request) -> Mapping[str, Any]:
        self._check(request)
        sampling = request.sampling
        counts = [n for n in (request.logprobs, request.prompt_logprobs) if n is not None]
        prompt: dict[str, Any] = {"input_ids": request.prompt}
        if request.images:
            prompt = _with_images(self.illustrated(request))
        return {
            **prompt,
            "sampling_params": {
                "max_new_tokens": request.max_tokens,
                **sampling_fields(sampling),
                "sampling_seed": None if is_greedy(sampling) else sampling.seed,
                "stop_token_ids": sorted(request.stop_token_ids),
                "ignore_eos": not request.stop_token_ids,  # it would ignore those too
                "ebnf": None if request.constraint is None else request.constraint.lark,
            },
            "lora_path": None if request.adapter is None else self._adapter_labels[request.adapter],
            "return_logprob": bool(counts),
            "top_logprobs_num": max(counts, default=0),
            "logprob_start_len": -1 if request.prompt_logprobs is None else 0,
            "stream": True,
        }

    def _check(self, request: Request) -> None:
        sampling = request.sampling
        if sampling.seed is not None and not is_greedy(sampling) and not self._has_kernels:
            raise refusal("SGLang", "seed", "cannot sample from a seed without its GPU kernels")
        if sampling.repetition_penalty > _MAX_REPETITION_PENALTY:
            raise refusal(
                "SGLang", "repetition_penalty", f"takes {_MAX_REPETITION_PENALTY} at most"
            )
        reshaping = {
            "logit_bias": sampling.logit_bias,
            "presence_penalty": sampling.presence_penalty,
            "frequency_penalty": sampling.frequency_penalty,
            "repetition_penalty": sampling.repetition_penalty != 1,
        }
        if request.constraint is not None:
            reshaping[request.constraint.param] = True
        other = next((name for name, is_set in reshaping.items() if is_set), None)
        if request.logprobs is not None and other:
            raise refusal("SGLang", "logprobs", f"cannot give the model's own along with {other}")

    def reader(self, request: Request) -> Reader:
        prompt_count = request.prompt_logprobs

        def read(event: Mapping[str, Any]) -> Progress:
            nonlocal prompt_count
            meta = event["meta_info"]
            finish = meta["finish_reason"] or {}
            if finish.get("type") == "abort":  # with a token that the model never wrote
                raise EngineError(finish.get("message") or "it aborted the request")
            prompt_scores = _scores(meta, "input", prompt_count)[1:]
            if prompt_scores:  # every event repeats them
                prompt_count = None
            return Progress(
                tuple(event["output_ids"]),
                _scores(meta, "output", request.logprobs),
                prompt_scores,
                0 if request.images else meta["cached_tokens"],  # counting them cached them
                has_stopped=finish.get("type") == "stop",
            )

        return read


def _scores(meta: Mapping[str, Any], side: str, count: int | None) -> tuple[TokenScore, ...]:
    if count is None:
        return ()
    chosen = meta.get(f"{side}_token_logprobs") or []
    likeliest = meta.get(f"{side}_top_logprobs") or [None] * len(chosen)
    return tuple(
        TokenScore(*_pair(entry), tuple(map(_pair, (top or [])[:count])))
        for entry, top in zip(chosen, likeliest, strict=True)
    )


def _pair(entry: Sequence[Any]) -> tuple[int, float]:
    logprob, token_id, _text = entry
    return token_id, _LEAST_LOGPROB if logprob is None else logprob

"""vLLM, through its OpenAI completion route, and its chat route for images."""

import json
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from xinf.engine.engine import EngineInfo
from xinf.engine.request import Request, TokenScore
from xinf.errors import LaunchError
from xinf.model.backends import register_backend
from xinf.model.environments import Environment
from xinf.model.llm.outside.backend import Plan
from xinf.model.llm.outside.child import Child, Command
from xinf.model.llm.outside.dialect import Dialect, Progress, Reader
from xinf.model.llm.outside.events import EngineError
from xinf.model.llm.outside.isolated import (
    COMMON_ALIASES,
    IsolatedBackend,
    count_devices,
    own_address,
    sampling_fields,
    unless_set,
)
from xinf.model.llm.outside.options import as_flags
from xinf.model.llm.outside.vision import Illustrated, StockVision

_MODEL = "model"
_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # the only limits that it takes
_TRACE_ONLY = {"mode": 2, "backend": "eager"}
# A chat comes rendered already, as the first part of its only message.
_AS_RENDERED = {
    "chat_template": "{{ messages[0]['content'][0]['text'] }}",
    "chat_template_content_format": "openai",
}
_SPARE_TOKENS = 256  # it rounds down to blocks of up to 128 tokens, and keeps one for itself

_LISTENING = """host port uds grpc grpc_port api_key root_path config headless api_server_count
    ssl_keyfile ssl_certfile enable_scale_out tokens_only kv_events_config kv_transfer_config
    ec_transfer_config otlp_traces_endpoint master_addr master_port nnodes node_rank device_ids
    distributed_executor_backend data_parallel_size data_parallel_rank data_parallel_address"""
_FILES_AND_CODE = """model tokenizer hf_config_path hf_token revision download_dir lora_modules
    trust_remote_code allowed_local_media_path middleware worker_cls worker_extension_cls
    scheduler_cls logits_processors model_class_overrides io_processor_plugin tool_parser_plugin
    reasoning_parser_plugin tool_server log_config_file logging_config"""
_ANSWERS = """served_model_name max_model_len max_num_seqs skip_tokenizer_init logprobs_mode
    generation_config override_generation_config structured_outputs_config chat_template
    chat_template_content_format enable_auto_tool_choice tool_call_parser reasoning_parser"""


@register_backend
class VLLMBackend(IsolatedBackend):
    name = "vLLM"
    priority = 20
    cpu_priority = -10
    package = "vllm"
    bnb_package = "vllm-bnb-plugin"
    aliases = COMMON_ALIASES
    reserved = frozenset(f"{_LISTENING} {_FILES_AND_CODE} {_ANSWERS}".split())

    @classmethod
    def device_kind(cls, environment: Environment) -> str:
        return "cpu" if (environment.version("vllm") or "").endswith("cpu") else "cuda"

    def own_command(self, plan: Plan) -> Command:
        grant = plan.grant
        flags = {
            # Its key guards only some routes, and /invocations is not one of them.
            "uds": str(plan.address.socket),
            "served_model_name": _MODEL,
            "max_model_len": plan.context_length,
            "max_num_seqs": self.options.max_num_seqs,
            "generation_config": "vllm",  # the request's settings alone, and none of the model's
            "structured_outputs_config": {"backend": "guidance"},
            "enable_prompt_tokens_details": True,
            "disable_uvicorn_access_log": True,
            # Between hosts, a pipeline sends far less than split tensors do.
            **self.common_flags(plan, widest_tensor_split=max(grant.gpu_count, 1)),
            **self._memory_flags(plan),
            **self._lora_flags(),
            **(_AS_RENDERED if _has_vision(plan) else {}),
        }
        env = {
            "VLLM_API_KEY": plan.address.key,
            "VLLM_HOST_IP": own_address(grant),
            "VLLM_NO_USAGE_STATS": "1",
        }
        if node := grant.node:
            flags |= {"nnodes": node.count, "node_rank": node.rank}
            flags |= {"master_addr": node.head_host, "master_port": node.head_port}
            flags |= {"distributed_executor_backend": "mp", "headless": node.rank > 0 or None}
        if grant.device_kind == "cpu":
            # Compiling takes minutes and a C++ compiler. A pipeline must at least be traced,
            # since only the warm-up that comes with that makes the buffers between its stages.
            is_pipeline = flags["pipeline_parallel_size"] > 1
            flags |= {"compilation_config": _TRACE_ONLY} if is_pipeline else {"enforce_eager": True}
            env |= _cpu_variables(self.environment)
        serve = [
            *self.environment.module_command("vllm.entrypoints.cli.main"),
            "serve",
            str(plan.path),
        ]
        return Command([*serve, *as_flags(flags | self.extra)], env, uses_socket=True)

    def _memory_flags(self, plan: Plan) -> dict[str, Any]:
        """On a GPU it measures its own needs, and gives the rest of its share to the KV cache."""
        grant, flags = plan.grant, dict[str, Any]()
        if grant.device_kind != "cpu":
            flags["gpu_memory_utilization"] = round(grant.memory_share, 4)
        if grant.device_kind == "cpu" or self.options.kv_cache_tokens:
            per_token = self.footprint(plan.config, 0).on(grant.device_kind).kv_bytes_per_token
            kv_bytes = (plan.kv_tokens + _SPARE_TOKENS) * per_token
            flags["kv_cache_memory_bytes"] = kv_bytes // count_devices(grant) or None
        return flags

    def _lora_flags(self) -> dict[str, Any]:
        if not (adapters := self.read_adapters()):
            return {}
        rank = max(adapter.rank for adapter in adapters)
        if rank > _LORA_RANKS[-1]:
            raise LaunchError(f"vLLM takes adapters up to rank {_LORA_RANKS[-1]}, not {rank}.")
        return {
            "enable_lora": True,
            "lora_modules": [json.dumps({"name": a.label, "path": a.path}) for a in adapters],
            "max_loras": min(len(adapters), self.options.max_num_seqs),
            "max_cpu_loras": len(adapters),
            "max_lora_rank": next(limit for limit in _LORA_RANKS if limit >= rank),
        }

    def dialect(self, plan: Plan, child: Child) -> Dialect:
        vision = VLLMVision(child, plan.path, self.trust_remote_code) if _has_vision(plan) else None
        return VLLMDialect(self.describe(plan, plan.context_length, vision), self.adapter_labels())


def _has_vision(plan: Plan) -> bool:
    return bool(plan.config.get("vision_config"))


def _cpu_variables(environment: Environment) -> dict[str, str]:
    """By default it pins itself to all the cores, which other models need too."""
    defaults = {"VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    if (openmp := environment.python.parent.parent / "lib" / "libiomp5.so").exists():
        defaults["LD_PRELOAD"] = str(openmp)
    return unless_set(defaults)


class VLLMVision(StockVision):
    def expand(self, prompt: Illustrated) -> Sequence[int]:
        tokens: list[int] = self._child.call("/tokenize", _as_chat(prompt))["tokens"]
        return tokens


def _as_chat(prompt: Illustrated) -> dict[str, Any]:
    images = ({"type": "image_url", "image_url": {"url": url}} for url in prompt.urls)
    content = [{"type": "text", "text": prompt.text}, *images]
    return {"messages": [{"role": "user", "content": content}], "add_special_tokens": False}


class VLLMDialect(Dialect):
    route = "/v1/completions"

    def __init__(self, info: EngineInfo, adapter_labels: Mapping[str, str]) -> None:
        super().__init__(info)
        self._adapter_labels = adapter_labels

    def route_for(self, request: Request) -> str:
        return "/v1/chat/completions" if request.images else self.route

    def body(self, request: Request) -> Mapping[str, Any]:
        seed, constraint = request.sampling.seed, request.constraint
        return {
            "model": _MODEL if request.adapter is None else self._adapter_labels[request.adapter],
            **(self._chat(request) if request.images else _completion(request)),
            "max_tokens": request.max_tokens,
            **sampling_fields(request.sampling),
            "seed": None if seed is None else seed % 2**63,  # it would take -1 for no seed
            "stop_token_ids": sorted(request.stop_token_ids),
            "ignore_eos": constraint is None,  # it would run on past the end of a grammar
            "structured_outputs": None if constraint is None else {"grammar": constraint.lark},
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }

    def reader(self, request: Request) -> Reader:
        return partial(_read, request)

    def _chat(self, request: Request) -> dict[str, Any]:
        scoring = {"logprobs": True, "top_logprobs": request.logprobs}
        return _as_chat(self.illustrated(request)) | ({} if request.logprobs is None else scoring)


def _completion(request: Request) -> dict[str, Any]:
    counts = [n for n in (request.logprobs, request.prompt_logprobs) if n is not None]
    return {
        "prompt": request.prompt,
        "logprobs": max(counts, default=None),
        "echo": request.prompt_logprobs is not None,  # a stream's only way to score the prompt
    }


def _read(request: Request, event: Mapping[str, Any]) -> Progress:
    if not event["choices"]:
        details = event["usage"].get("prompt_tokens_details") or {}
        return Progress(num_cached_tokens=details.get("cached_tokens") or 0)
    (choice,) = event["choices"]
    if (reason := choice.get("finish_reason")) not in (None, "stop", "length"):
        raise EngineError(f"it ended the request with {reason!r}")
    token_ids, table = tuple(choice.get("token_ids") or ()), choice.get("logprobs") or {}
    if request.images:
        table = _as_table(table.get("content") or ())
    num_rows = len(table.get("tokens", ()))
    num_echoed = max(num_rows - len(token_ids), 0)
    return Progress(
        token_ids,
        scores=_scores(table, range(num_echoed, num_rows), request.logprobs),
        prompt_scores=_scores(table, range(1, num_echoed), request.prompt_logprobs),
        has_stopped=reason == "stop",
    )


def _as_table(rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """A chat's scores in the shape of a completion's."""
    return {
        "tokens": [row["token"] for row in rows],
        "token_logprobs": [row["logprob"] for row in rows],
        "top_logprobs": [{t["token"]: t["logprob"] for t in row["top_logprobs"]} for row in rows],
    }


def _scores(table: Mapping[str, Any], rows: range, count: int | None) -> tuple[TokenScore, ...]:
    """Each token is spelled "token_id:7042", and the chosen one is always among the likeliest."""
    if count is None:
        return ()

    def score(row: int) -> TokenScore:
        likeliest = sorted(table["top_logprobs"][row].items(), key=lambda pair: -pair[1])
        top = tuple((_token_id(token), logprob) for token, logprob in likeliest[:count])
        return TokenScore(_token_id(table["tokens"][row]), table["token_logprobs"][row], top)

    return tuple(map(score, rows))


def _token_id(token: str) -> int:
    return int(token.removeprefix("token_id:"))

"""From a model's folder to an engine that has been checked and warmed up."""

import gc
import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from xinf.engine.adapter import Adapter
from xinf.engine.cores import P, R, Stepper, sharing_cores
from xinf.engine.engine import Engine, EngineInfo
from xinf.engine.options import PAGE_SIZE, UNSTATED_CONTEXT_LENGTH, EngineOptions, pages_for
from xinf.engine.page_pool import PagePool
from xinf.engine.pipeline import Stage
from xinf.engine.request import Request, SamplingParams
from xinf.engine.scheduler import Limits, Scheduler
from xinf.errors import InvalidRequestError, LaunchError
from xinf.model.blocks import Shard
from xinf.model.llm.transformers import device as devices
from xinf.model.llm.transformers.adapters.peft_files import read_adapter
from xinf.model.llm.transformers.checkpoint import is_quantized
from xinf.model.llm.transformers.executor import ModelExecutor, Runner
from xinf.model.llm.transformers.family import Family, family_of, is_image_text
from xinf.model.llm.transformers.kernels.reference import Kernels
from xinf.model.llm.transformers.packed import PackedRunner
from xinf.model.llm.transformers.runner_choice import Choice, RunnerChooser, choose_kernels
from xinf.model.llm.transformers.stage.executor import StageExecutor
from xinf.model.llm.transformers.stand_ins import exact_layers
from xinf.model.llm.transformers.verdicts import Verdicts
from xinf.model.llm.transformers.vision.probe import Probe
from xinf.model.llm.transformers.vision.processor import Processor
from xinf.model.memory import Architecture

logger = logging.getLogger(__name__)

_MIN_CONTEXT_LENGTH = 8


@dataclass(frozen=True)
class _Parts:
    model: Any
    runner: Runner
    scheduler: Scheduler
    info: EngineInfo
    adapters: dict[str, Adapter]


def load_engine(
    folder: Path, options: EngineOptions, cache_dir: Path, kv_bytes: int | None = None
) -> Engine:
    """`cache_dir` keeps compiled kernels and the verdicts of checks between launches.

    Without `kv_bytes`, KV gets a share of the memory that is free once the weights are loaded.
    """
    with _loading(options):
        return _load(folder, options, cache_dir, kv_bytes)


def load_stage(folder: Path, options: EngineOptions, cache_dir: Path, shard: Shard) -> Stage:
    if options.runner == "padded":
        raise LaunchError("A model in stages needs the packed runner. Leave the runner out.")
    options = replace(options, runner="packed", kv_cache_tokens=shard.kv_tokens)
    with _loading(options):
        config = transformers.AutoConfig.from_pretrained(folder)
        parts = _assemble(folder, config, options, cache_dir, 0, shard=shard)
    assert isinstance(parts.runner, PackedRunner)
    compute = _on_cores(StageExecutor(parts.runner, shard.is_last), options, parts.info)
    summary = f"{shard.count} stages, {parts.info.summary}"
    return Stage(compute, parts.scheduler, replace(parts.info, summary=summary))


@contextmanager
def _loading(options: EngineOptions) -> Iterator[None]:
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(options.num_threads or devices.default_threads())
    try:
        yield
    except LaunchError:
        raise
    except Exception as error:
        raise LaunchError(f"The model could not be loaded: {error}") from error


def _load(folder: Path, options: EngineOptions, cache_dir: Path, kv_bytes: int | None) -> Engine:
    """A model whose images cannot be served exactly is served for text alone."""
    is_trusted = options.trust_remote_code
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=is_trusted)

    def build(processor: Processor | None) -> Engine:
        parts = _assemble(folder, config, options, cache_dir, kv_bytes, processor)
        execute = _on_cores(ModelExecutor(parts.runner), options, parts.info)
        engine = Engine(parts.scheduler, execute, parts.info, partial(read_adapter, parts.model))
        engine.use_adapters(parts.adapters)
        return engine

    reason = None
    if is_image_text(config):
        try:
            return build(Processor(folder, options.mm_processor_kwargs or {}, is_trusted))
        except LaunchError:
            raise
        except Exception as error:  # noqa: BLE001 - stock code that we drive oddly can raise anything
            reason = " ".join(str(error).split()) or repr(error)
        logger.warning("Not taking images: %s", reason)
        gc.collect()  # the first model, before the second is loaded
    elif not (type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or is_trusted):
        raise LaunchError(f"transformers has no decoder-only model for {config.model_type}.")
    if options.image_detail or options.mm_processor_kwargs:
        raise LaunchError(
            f"This model takes no images here{f' ({reason})' if reason else ''}. "
            "Leave out image_detail and mm_processor_kwargs."
        )
    engine = build(None)
    engine.info = replace(engine.info, why_no_vision=reason)
    return engine


def _assemble(
    folder: Path,
    config: Any,
    options: EngineOptions,
    cache_dir: Path,
    kv_bytes: int | None,
    processor: Processor | None = None,
    shard: Shard | None = None,
) -> _Parts:
    device = devices.choose_device(options.device)
    family = family_of(config, _context_length(config, options), with_images=bool(processor))
    model = family.load(folder, device, options, shard)
    try:
        adapters = {name: read_adapter(model, name, at) for name, at in options.adapters.items()}
    except InvalidRequestError as error:
        raise LaunchError(error.message, param="peft_model_config", code=error.code) from None
    layers = shard and (shard.start, shard.end)
    circumstances = devices.device_name(device), options.torch_dtype, options.mm_processor_kwargs
    verdicts = Verdicts(cache_dir, folder, type(model).__name__, layers, *circumstances)
    if is_quantized(model):
        kernels = Kernels()  # and its weights stay as they are
    else:
        kernels = choose_kernels(model, options, verdicts, cache_dir)
        kernels.prepare_weights(model)

    # A step should be long enough to keep the device busy, and short enough not to stall streams.
    budget = options.max_num_batched_tokens or (256 if device.type == "cpu" else 2048)
    kv_bytes = devices.kv_budget(device) if kv_bytes is None else kv_bytes
    count_pages = partial(_count_pages, options, family.context_length, kv_bytes)
    probe = Probe(model, processor) if processor else None
    with torch.inference_mode(), exact_layers(model) if is_quantized(model) else nullcontext():
        chooser = RunnerChooser(model, family, kernels, verdicts, budget, count_pages, probe)
        choice = chooser.choose(options.runner)

    context_length = min(family.context_length, choice.num_pages * PAGE_SIZE)
    if context_length < family.context_length:
        logger.warning("The context is cut to %d tokens, which is all that fits.", context_length)
    limits = Limits(context_length, options.max_num_seqs, budget, options.max_queued_requests)
    scratch = PagePool(choice.num_pages, PAGE_SIZE, cache_prefixes=False)
    _warm_up(choice.runner, Scheduler(scratch, limits), next(iter(adapters.values()), None))
    reach, depth = _reach(config, context_length), shard.count if shard else 1
    limits = replace(limits, max_positions=reach, steps_in_flight=depth)
    cache_prefixes = choice.is_paged and options.enable_prefix_caching
    pool = PagePool(choice.num_pages, PAGE_SIZE, cache_prefixes=cache_prefixes)
    summary = f"{choice.name}, {kernels.name}"
    vision = probe.vision(context_length, options.image_detail or "high") if probe else None
    info = EngineInfo(context_length, family.config.vocab_size, str(device), summary, vision=vision)
    info = _with_contexts(info, model, family, choice)
    return _Parts(model, choice.runner, Scheduler(pool, limits), info, adapters)


def _on_cores(execute: Stepper[P, R], options: EngineOptions, info: EngineInfo) -> Stepper[P, R]:
    if info.device != "cpu" or options.num_threads:
        return execute
    return sharing_cores(execute, torch.get_num_threads(), torch.set_num_threads)


def _with_contexts(info: EngineInfo, model: Any, family: Family, choice: Choice) -> EngineInfo:
    if not choice.is_paged:
        cause = f", since {reason}" if (reason := family.why_not_packed()) else ""
        return replace(info, why_no_contexts=f"it is on the padded runner{cause}")
    width = model.get_input_embeddings().embedding_dim if family.takes_embeddings() else None
    hidden_width = family.config.hidden_size
    return replace(info, why_no_contexts=None, hidden_width=hidden_width, embedding_width=width)


def _reach(config: Any, context_length: int) -> int | None:
    """How far a context that drops tokens may go, if the packed runner is exact that far."""
    limit = _max_positions(config)
    return context_length if limit and family_of(config, limit).why_not_packed() else limit


def _max_positions(config: Any) -> int | None:
    return Architecture.from_config(config.to_dict()).context_length


def _context_length(config: Any, options: EngineOptions) -> int:
    limit = _max_positions(config)
    length: int = options.context_length or limit or UNSTATED_CONTEXT_LENGTH
    if length < _MIN_CONTEXT_LENGTH:
        raise LaunchError(f"The context length must be at least {_MIN_CONTEXT_LENGTH}.")
    if limit and length > limit:
        raise LaunchError(
            f"The context length {length} is more than this model's {limit}. Ask for no more."
        )
    return length


def _count_pages(
    options: EngineOptions, context_length: int, kv_bytes: int, bytes_per_token: int
) -> int:
    context_pages = pages_for(context_length)
    if options.kv_cache_tokens:
        num_pages = pages_for(options.kv_cache_tokens)
    else:
        num_pages = options.max_num_seqs * context_pages
        if bytes_per_token:  # a purely recurrent model has no KV
            num_pages = min(num_pages, kv_bytes // (bytes_per_token * PAGE_SIZE))
    # A context that nobody asked for shrinks to fit. One that was asked for does not.
    if num_pages < (context_pages if options.context_length else 1):
        raise LaunchError(
            f"A context of {context_length} tokens needs "
            f"{context_length * bytes_per_token / 2**20:,.0f} MiB of KV, but there is room for "
            f"{max(num_pages, 0) * PAGE_SIZE} tokens. Lower --context-length, or raise "
            "--kv-cache-tokens."
        )
    return num_pages


def _warm_up(runner: Runner, scheduler: Scheduler, adapter: Adapter | None) -> None:
    """A real prefill and decode, so that the first request finds everything compiled."""
    execute = ModelExecutor(runner)
    scheduler.add(Request("greedy", (0, 1, 2), SamplingParams(0), max_tokens=2))
    scheduler.add(Request("sampled", (0, 1, 2), SamplingParams(1), max_tokens=2), adapter=adapter)
    while step := scheduler.schedule():
        for output in scheduler.complete(step, execute(step)):
            if output.error:
                raise LaunchError(f"The model failed its warm-up. {output.error}")

"""From a model's folder to an engine that has been checked and warmed up."""

import gc
import logging
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from xinf.engine.cores import sharing_cores
from xinf.engine.engine import Engine, EngineInfo
from xinf.engine.options import PAGE_SIZE, UNSTATED_CONTEXT_LENGTH, EngineOptions, pages_for
from xinf.engine.page_pool import PagePool
from xinf.engine.request import Request, SamplingParams
from xinf.engine.scheduler import Limits, Scheduler
from xinf.engine.step import Executor
from xinf.errors import LaunchError
from xinf.model.llm.transformers import device as devices
from xinf.model.llm.transformers.checkpoint import is_quantized
from xinf.model.llm.transformers.executor import ModelExecutor
from xinf.model.llm.transformers.family import family_of, is_image_text
from xinf.model.llm.transformers.kernels.reference import Kernels
from xinf.model.llm.transformers.runner_choice import RunnerChooser, choose_kernels
from xinf.model.llm.transformers.stand_ins import exact_layers
from xinf.model.llm.transformers.verdicts import Verdicts
from xinf.model.llm.transformers.vision.probe import Probe
from xinf.model.llm.transformers.vision.processor import Processor
from xinf.model.memory import Architecture

logger = logging.getLogger(__name__)

_MIN_CONTEXT_LENGTH = 8


def load_engine(
    folder: Path, options: EngineOptions, cache_dir: Path, kv_bytes: int | None = None
) -> Engine:
    """`cache_dir` keeps compiled kernels and the verdicts of checks between launches.

    Without `kv_bytes`, KV gets a share of the memory that is free once the weights are loaded.
    """
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(options.num_threads or devices.default_threads())
    try:
        return _load(folder, options, cache_dir, kv_bytes)
    except LaunchError:
        raise
    except Exception as error:
        raise LaunchError(f"The model could not be loaded: {error}") from error


def _load(folder: Path, options: EngineOptions, cache_dir: Path, kv_bytes: int | None) -> Engine:
    """A model whose images cannot be served exactly is served for text alone."""
    is_trusted = options.trust_remote_code
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=is_trusted)
    build = partial(_build, folder, config, options, cache_dir, kv_bytes)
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


def _build(
    folder: Path,
    config: Any,
    options: EngineOptions,
    cache_dir: Path,
    kv_bytes: int | None,
    processor: Processor | None,
) -> Engine:
    device = devices.choose_device(options.device)
    family = family_of(config, _context_length(config, options), with_images=bool(processor))
    model = family.load(folder, device, options)
    circumstances = devices.device_name(device), options.torch_dtype, options.mm_processor_kwargs
    verdicts = Verdicts(cache_dir, folder, type(model).__name__, *circumstances)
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
    executor: Executor = ModelExecutor(choice.runner)
    _warm_up(
        executor, Scheduler(PagePool(choice.num_pages, PAGE_SIZE, cache_prefixes=False), limits)
    )
    if device.type == "cpu" and not options.num_threads:
        executor = sharing_cores(executor, torch.get_num_threads(), torch.set_num_threads)
    cache_prefixes = choice.shares_prefixes and options.enable_prefix_caching
    pool = PagePool(choice.num_pages, PAGE_SIZE, cache_prefixes=cache_prefixes)
    summary = f"{choice.name}, {kernels.name}"
    vision = probe.vision(context_length, options.image_detail or "high") if probe else None
    info = EngineInfo(context_length, family.config.vocab_size, str(device), summary, vision=vision)
    return Engine(Scheduler(pool, limits), executor, info)


def _context_length(config: Any, options: EngineOptions) -> int:
    limit = Architecture.from_config(config.to_dict()).context_length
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


def _warm_up(execute: Executor, scheduler: Scheduler) -> None:
    """A real prefill and decode, so that the first request finds everything compiled."""
    for name, temperature in (("greedy", 0), ("sampled", 1)):
        scheduler.add(Request(name, (0, 1, 2), SamplingParams(temperature), max_tokens=2))
    while step := scheduler.schedule():
        for output in scheduler.complete(step, execute(step)):
            if output.error:
                raise LaunchError(f"The model failed its warm-up. {output.error}")

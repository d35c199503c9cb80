"""From a model's folder to an engine that has been checked and warmed up."""

import gc
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from xinf.engine.cores import P, R, Stepper, sharing_cores
from xinf.engine.engine import AdapterReader, Engine, EngineInfo
from xinf.engine.options import PAGE_SIZE, EngineOptions
from xinf.engine.page_pool import PagePool
from xinf.engine.pipeline import Stage
from xinf.engine.request import Request, SamplingParams
from xinf.engine.scheduler import Limits, Scheduler
from xinf.errors import LaunchError
from xinf.model.blocks import Shard
from xinf.model.llm.transformers import device as devices
from xinf.model.llm.transformers.adapters.peft_files import read_adapter
from xinf.model.llm.transformers.assembly import Assembly
from xinf.model.llm.transformers.executor import ModelExecutor, Runner
from xinf.model.llm.transformers.family import is_image_text
from xinf.model.llm.transformers.runner_choice import Choice
from xinf.model.llm.transformers.stage.executor import StageExecutor
from xinf.model.llm.transformers.stage.spread import equal_shards, spread
from xinf.model.llm.transformers.vision.processor import Processor
from xinf.model.memory import Grant

logger = logging.getLogger(__name__)


def load_engine(
    folder: Path, options: EngineOptions, cache_dir: Path, grant: Grant | None = None
) -> Engine:
    """`cache_dir` keeps compiled kernels and the verdicts of checks between launches.

    Without a grant, KV gets a share of the memory that is free once the weights are loaded.
    """
    with _loading(options):
        is_trusted = options.trust_remote_code
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=is_trusted)
        if grant is not None and grant.gpu_count > 1:
            return _load_spread(folder, config, _packed(options), cache_dir, grant)
        return _load_whole(folder, config, options, cache_dir, grant)


def load_stage(folder: Path, options: EngineOptions, cache_dir: Path, shard: Shard) -> Stage:
    options = replace(_packed(options), kv_cache_tokens=shard.kv_tokens)
    with _loading(options):
        config = transformers.AutoConfig.from_pretrained(folder)
        device = devices.choose_device(options.device)
        assembly = Assembly(folder, config, options, cache_dir, device, shard=shard)
        choice = assembly.choose_runner(kv_bytes=0)
        scheduler, info = _warmed_up(assembly, choice, num_stages=shard.count)
    executor = StageExecutor(choice.runner, shard.is_last, assembly.kernels.is_asynchronous)
    compute = _on_cores(executor, assembly)
    return Stage(compute, scheduler, replace(info, summary=f"{shard.count} stages, {info.summary}"))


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
    devices.dismiss_threads()


def _packed(options: EngineOptions) -> EngineOptions:
    if options.runner == "padded" or options.adapters:
        raise LaunchError(
            "A model whose layers are divided takes no adapters and no padded runner."
        )
    return replace(options, runner="packed")


def _load_whole(
    folder: Path, config: Any, options: EngineOptions, cache_dir: Path, grant: Grant | None
) -> Engine:
    """A model whose images cannot be served exactly is served for text alone."""
    is_trusted, device = options.trust_remote_code, devices.choose_device(options.device)

    def build(processor: Processor | None) -> Engine:
        assembly = Assembly(folder, config, options, cache_dir, device, processor)
        choice = assembly.choose_runner(assembly.kv_bytes(grant))
        engine = _engine(assembly, choice, partial(read_adapter, assembly.model))
        engine.use_adapters(assembly.adapters)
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


def _load_spread(
    folder: Path, config: Any, options: EngineOptions, cache_dir: Path, grant: Grant
) -> Engine:
    """A stage on each of the grant's devices, all in this process."""
    kind = devices.choose_device(options.device).type
    stages = [
        Assembly(folder, config, options, cache_dir, devices.nth(kind, shard.index), shard=shard)
        for shard in equal_shards(folder, options, grant.gpu_count)
    ]
    sizes = [stage.bytes_per_token() for stage in stages]
    grants = (replace(grant, kv_bytes=grant.kv_bytes * size // sum(sizes)) for size in sizes)
    tokens = min(s.kv_bytes(g) // size for s, g, size in zip(stages, grants, sizes, strict=True))
    choices = [
        stage.choose_runner(tokens * size) for stage, size in zip(stages, sizes, strict=True)
    ]
    runner = spread([choice.runner for choice in choices])
    name = f"{len(stages)} devices, {choices[0].name}"
    return _engine(stages[0], replace(choices[0], runner=runner, name=name))


def _engine(assembly: Assembly, choice: Choice, reader: AdapterReader | None = None) -> Engine:
    scheduler, info = _warmed_up(assembly, choice)
    executor = ModelExecutor(choice.runner, assembly.kernels.is_asynchronous)
    return Engine(scheduler, _on_cores(executor, assembly), info, reader)


def _warmed_up(
    assembly: Assembly, choice: Choice, num_stages: int = 1
) -> tuple[Scheduler, EngineInfo]:
    options, wanted = assembly.options, assembly.family.context_length
    context_length = min(wanted, choice.num_pages * PAGE_SIZE)
    if context_length < wanted:
        logger.warning("The context is cut to %d tokens, which is all that fits.", context_length)
    if options.speculative_tokens and not choice.is_paged:
        raise LaunchError(
            "speculative_tokens needs the packed runner, which cannot run this model."
        )
    sizes = options.max_num_seqs, assembly.step_tokens, options.max_queued_requests
    limits = Limits(context_length, *sizes)
    scratch = Scheduler(PagePool(choice.num_pages, PAGE_SIZE, cache_prefixes=False), limits)
    _warm_up(assembly, choice.runner, scratch)

    can_look_ahead = assembly.kernels.is_asynchronous and choice.is_paged and num_stages == 1
    looks_ahead = can_look_ahead and not options.speculative_tokens
    limits = replace(
        limits,
        max_positions=assembly.reach(context_length),
        steps_in_flight=2 if looks_ahead else num_stages,
        looks_ahead=looks_ahead,
        max_guessed_tokens=options.speculative_tokens or 0,
    )
    cache_prefixes = choice.is_paged and options.enable_prefix_caching
    pool = PagePool(choice.num_pages, PAGE_SIZE, cache_prefixes=cache_prefixes)
    return Scheduler(pool, limits), _describe(assembly, choice, context_length)


def _warm_up(assembly: Assembly, runner: Runner, scheduler: Scheduler) -> None:
    """A real prefill and decode, so that the first request finds everything compiled."""
    executor = ModelExecutor(runner, assembly.kernels.is_asynchronous)
    adapter = next(iter(assembly.adapters.values()), None)
    scheduler.add(Request("greedy", (0, 1, 2), SamplingParams(0), max_tokens=2))
    scheduler.add(Request("sampled", (0, 1, 2), SamplingParams(1), max_tokens=2), adapter=adapter)
    while step := scheduler.schedule():
        for output in scheduler.complete(step, executor.launch(step)()):
            if output.error:
                raise LaunchError(f"The model failed its warm-up. {output.error}")


def _describe(assembly: Assembly, choice: Choice, context_length: int) -> EngineInfo:
    family, probe = assembly.family, assembly.probe
    summary, detail = f"{choice.name}, {assembly.kernels.name}", assembly.options.image_detail
    vision = probe.vision(context_length, detail or "high") if probe else None
    info = EngineInfo(
        context_length, family.config.vocab_size, assembly.device.type, summary, vision=vision
    )
    if not choice.is_paged:
        cause = f", since {reason}" if (reason := family.why_not_packed()) else ""
        return replace(info, why_no_contexts=f"it is on the padded runner{cause}")
    table, hidden_width = assembly.model.get_input_embeddings(), family.config.hidden_size
    width = table.embedding_dim if family.takes_embeddings() else None
    return replace(info, why_no_contexts=None, hidden_width=hidden_width, embedding_width=width)


def _on_cores(execute: Stepper[P, R], assembly: Assembly) -> Stepper[P, R]:
    if assembly.device.type != "cpu" or assembly.options.num_threads:
        return execute
    return sharing_cores(execute, torch.get_num_threads(), torch.set_num_threads)

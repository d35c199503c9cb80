"""A model, or a stage of one, on one device: its weights, its kernels and then its runner."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch

from xinf.engine.options import PAGE_SIZE, UNSTATED_CONTEXT_LENGTH, EngineOptions, pages_for
from xinf.errors import InvalidRequestError, LaunchError
from xinf.model.blocks import Shard
from xinf.model.llm.transformers import device as devices
from xinf.model.llm.transformers.adapters.peft_files import read_adapter
from xinf.model.llm.transformers.checkpoint import is_quantized
from xinf.model.llm.transformers.family import family_of
from xinf.model.llm.transformers.packed import PagedModel
from xinf.model.llm.transformers.runner_choice import Choice, RunnerChooser, choose_kernels
from xinf.model.llm.transformers.stand_ins import exact_layers
from xinf.model.llm.transformers.verdicts import Verdicts
from xinf.model.llm.transformers.vision.probe import Probe
from xinf.model.llm.transformers.vision.processor import Processor
from xinf.model.memory import Architecture, Grant

_MIN_CONTEXT_LENGTH = 8
_LOGIT_ROWS = 256  # of a rehearsal: as many as a step may score
_SAMPLING_COPIES = 8  # of its logits, in float32, at the most


class Assembly:
    def __init__(
        self,
        folder: Path,
        config: Any,
        options: EngineOptions,
        cache_dir: Path,
        device: torch.device,
        processor: Processor | None = None,
        shard: Shard | None = None,
    ) -> None:
        self.config, self.options, self.device, self._shard = config, options, device, shard
        self.family = family_of(
            config, _context_length(config, options), with_images=bool(processor)
        )
        self.model = model = self.family.load(folder, device, options, shard)
        try:
            self.adapters = {
                name: read_adapter(model, name, at) for name, at in options.adapters.items()
            }
        except InvalidRequestError as error:
            raise LaunchError(error.message, param="peft_model_config", code=error.code) from None
        layers, settings = shard and (shard.start, shard.end), options.mm_processor_kwargs
        circumstances = (
            devices.device_name(device),
            options.torch_dtype,
            options.quantization,
            settings,
        )
        self._verdicts = Verdicts(cache_dir, folder, type(model).__name__, layers, *circumstances)
        with devices.current(device):
            self.kernels = choose_kernels(model, options, self._verdicts, cache_dir)
        if not is_quantized(model):  # whose weights stay as they are
            self.kernels.prepare_weights(model)
        self.probe = Probe(model, processor) if processor else None
        # A step should be long enough to keep the device busy, but must not stall streams.
        self.step_tokens = options.max_num_batched_tokens or (256 if device.type == "cpu" else 2048)

    def kv_bytes(self, grant: Grant | None) -> int:
        with self._running():
            return devices.kv_budget(self.device, grant, self._rehearse)

    def bytes_per_token(self) -> int:
        """On the packed runner."""
        with self._running():
            return PagedModel(self.model, self.kernels, self.family.windows).bytes_per_token

    def choose_runner(self, kv_bytes: int) -> Choice:
        count_pages = partial(_count_pages, self.options, self.family.context_length, kv_bytes)
        chooser = RunnerChooser(
            self.model,
            self.family,
            self.kernels,
            self._verdicts,
            self.step_tokens,
            self.options.max_num_seqs,
            count_pages,
            self.probe,
            takes_incoming=self._shard is not None and not self._shard.is_first,
        )
        with (
            self._running(),
            exact_layers(self.model) if is_quantized(self.model) else nullcontext(),
        ):
            return chooser.choose(self.options.runner)

    def reach(self, context_length: int) -> int | None:
        """How far a context that drops tokens may go, if the packed runner is exact that far."""
        limit = _max_positions(self.config)
        return context_length if limit and family_of(self.config, limit).why_not_packed() else limit

    @contextmanager
    def _running(self) -> Iterator[None]:
        with torch.inference_mode(), devices.current(self.device):
            yield

    def _rehearse(self) -> None:
        """Take about as much memory as the largest step."""
        length = min(self.step_tokens, self.family.context_length)
        tokens = torch.zeros(max(self.step_tokens // length, 1), length, dtype=torch.int64)
        can_keep = "logits_to_keep" in inspect.signature(self.model.forward).parameters
        kept = {"logits_to_keep": _LOGIT_ROWS // len(tokens)} if can_keep else {}
        logits = self.model(input_ids=tokens.to(self.device), use_cache=False, **kept).logits
        rows = _SAMPLING_COPIES * self.options.max_num_seqs
        logits.new_empty(rows, logits.shape[-1], dtype=torch.float32)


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

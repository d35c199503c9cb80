"""What embedders and rerankers share: a sentence-transformers model behind the batcher."""

import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from sentence_transformers.util import batch_to_device
from transformers.utils.logging import disable_progress_bar

from xinf.errors import InvalidRequestError, LaunchError, XinfError
from xinf.model.embedding.backend import EncoderOptions
from xinf.model.embedding.batcher import Batcher, BatchJob
from xinf.model.embedding.linear import pack_linears
from xinf.model.embedding.ruler import Measure, Ruler
from xinf.model.embedding.task import Role, Truncation
from xinf.model.info import ModelInfo

# A text is cut this far past its limit, so that the model's own tokenizer makes the real cut.
SLACK_TOKENS = 16

# A step's budget, and a pass's fixed cost, in tokens. A CPU gains nothing from larger batches, and
# a short step lets a newcomer in sooner.
_CPU_TOKENS = 1024, 48
_ACCELERATOR_TOKENS = 16384, 2048


@dataclass(frozen=True, slots=True)
class Style:
    """What all the inputs of a pass have in common."""

    max_tokens: int
    prompt: str = ""
    role: Role | None = None


class Encoder(ABC):
    def __init__(self, loader: Any, path: Path, options: EncoderOptions, device_kind: str) -> None:
        # The tokenizer's own threads would take the cores from the model's.
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
        disable_progress_bar()
        self._model = loader(
            str(path),
            device=device_kind,
            local_files_only=True,
            trust_remote_code=options.trust_remote_code,
            model_kwargs={"dtype": options.dtype_on(device_kind)},
        ).eval()
        _check_weights(self._model.transformers_model)
        pack_linears(self._model.transformers_model.base_model)  # a head may share its matrix
        self._options = options
        self._device = self._model.device
        self._ruler = Ruler(_text_tokenizer(self._model, path))
        self._keeps_start = self._model.tokenizer.truncation_side == "right"
        self._context_length = _context_length(self._model, options.context_length)
        budget, pass_tokens = _CPU_TOKENS if device_kind == "cpu" else _ACCELERATOR_TOKENS
        self._budget = options.max_num_batched_tokens or budget
        self._batcher = Batcher(self._forward, self._budget, pass_tokens)

    def step(self, jobs: Sequence[BatchJob]) -> None:
        self._batcher.step(jobs)

    @abstractmethod
    def _outputs(self, features: dict[str, Any]) -> Sequence[Any]:
        """One for each input, from what the model's last stage left."""

    def _forward(self, inputs: list[Any], style: Style) -> tuple[Sequence[Any], Sequence[int]]:
        role = {"task": style.role} if style.role else {}
        features = self._model.preprocess(
            inputs, prompt=style.prompt or None, max_length=style.max_tokens, **role
        )
        if "attention_mask" in features:
            counts = features["attention_mask"].sum(dim=1).tolist()
        else:  # packed for FlashAttention
            counts = features["cu_seq_lens_q"].diff().tolist()
        return self._outputs(self._model(batch_to_device(features, self._device), **role)), counts

    @torch.inference_mode()
    def _warm_up(self, sample: Any, *texts: str) -> tuple[Any, int]:
        """The sample's output, and how many tokens the model adds to those of its texts."""
        [output], [count] = self._forward([sample], Style(self._context_length))
        return output, count - sum(map(self._ruler.count, texts))

    def _describe(self, ability: str, dimensions: int | None = None) -> ModelInfo:
        stages = ", ".join(type(stage).__name__ for stage in self._model)
        precision = str(next(self._model.parameters()).dtype).removeprefix("torch.")
        summary = f"{stages}; {precision}; {self._budget} tokens a step"
        device = self._device.type
        return ModelInfo((ability,), self._context_length, device, summary, dimensions=dimensions)

    def _limit(self, truncation: Truncation, added: int) -> int:
        """For a whole input, of which `added` tokens are not the caller's."""
        limit = truncation.max_tokens or self._context_length
        if not added < limit <= self._context_length:
            raise InvalidRequestError(
                f"truncate_prompt_tokens: for this model it should be from {added + 1} to "
                f"{self._context_length}, or -1 for the most, got {limit}.",
                param="truncate_prompt_tokens",
            )
        return limit

    def _refuse_unless_truncated(
        self, truncation: Truncation, measure: Measure, added: int, param: str
    ) -> None:
        """For a text that is over its limit."""
        if self._options.truncate if truncation.is_allowed is None else truncation.is_allowed:
            return
        count = f"{'' if measure.is_whole else 'over '}{measure.tokens + added}"
        raise InvalidRequestError(
            f"{param}: it has {count} tokens, and the model's limit is {self._context_length}. "
            'Split it, send "truncate": true, or launch the model with --truncate true.',
            param=param,
            code="context_length_exceeded",
        )

    def _shortened(self, measure: Measure, limit: int) -> str:
        """Spares the step's thread the tokenizing of what the model will not read."""
        return measure.piece(0, limit + SLACK_TOKENS) if self._keeps_start else measure.text


def overflow() -> XinfError:
    return XinfError("The model's numbers overflowed. Launch it with --torch-dtype float32.")


def _check_weights(network: Any) -> None:
    """transformers fills a missing tensor with noise, and marks only those that it has read."""
    was_read = {
        name: getattr(tensor, "_is_hf_initialized", False)
        for name, tensor in network.named_parameters()
        if not name.startswith("pooler.")  # an embedder pools by itself, so many are saved without
    }
    if any(was_read.values()) and (missing := [name for name in was_read if not was_read[name]]):
        raise LaunchError(
            f"The checkpoint lacks {len(missing)} of the model's tensors, such as {missing[0]}. "
            "It is incomplete, or was made for another task."
        )


def _text_tokenizer(model: Any, path: Path) -> Any:
    # Such a model would take a text that looks like a URL or a path for a file, and open it.
    if media := sorted({"image", "video", "audio"}.intersection(model.modalities)):
        raise LaunchError(f"{path} also reads {' and '.join(media)}; xinf runs only text encoders.")
    if (tokenizer := getattr(model.tokenizer, "backend_tokenizer", None)) is None:
        raise LaunchError(f"{path} has no tokenizer in the format of the tokenizers library.")
    return tokenizer


def _context_length(model: Any, asked: int | None) -> int:
    """By default what it was trained on, which can be less than it has positions for."""
    network = model.transformers_model
    positions = getattr(network.config, "max_position_embeddings", None) or 2**31
    # RoBERTa's positions start after the padding token's.
    padding = getattr(getattr(network.base_model, "embeddings", None), "position_embeddings", None)
    if (index := getattr(padding, "padding_idx", None)) is not None:
        positions -= index + 1
    if asked is not None and asked > positions:
        raise InvalidRequestError(
            f"context_length: the model has positions for {positions} tokens, not {asked}.",
            param="context_length",
        )
    return asked or int(min(model.max_seq_length, positions))

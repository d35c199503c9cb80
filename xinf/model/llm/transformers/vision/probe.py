"""Checks that a runner answers a prompt with images as stock `generate` does."""

import random
from collections.abc import Callable
from functools import cached_property, partial
from math import prod
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig

from xinf.engine.options import PAGE_SIZE, pages_for
from xinf.engine.page_pool import PagePool
from xinf.engine.request import Request
from xinf.engine.scheduler import Limits, Scheduler
from xinf.engine.step import Chunk, StepResult
from xinf.engine.vision import Detail
from xinf.model.llm.transformers import parity
from xinf.model.llm.transformers.executor import Runner
from xinf.model.llm.transformers.vision.encoder import Encoder
from xinf.model.llm.transformers.vision.processor import Processor, moved
from xinf.model.llm.transformers.vision.prompts import StockVision
from xinf.model.llm.transformers.vision.rows import ImageRows

_SIZE = 168, 112  # not square, so that rows and columns cannot be mistaken
_NUM_REPLY_TOKENS = 3
_NUM_STEPS = 5  # that the prompt is spread over, unless the step's limit makes it more


class Probe:
    """A prompt with one image twice, which shows what an image does to the next."""

    def __init__(self, model: Any, processor: Processor) -> None:
        self._model = model
        self._new_vision = partial(StockVision, processor, Encoder(model))
        import PIL.Image

        noise = PIL.Image.frombytes("RGB", _SIZE, random.Random(0).randbytes(3 * prod(_SIZE)))
        vision = self._new_vision(context_length=2**31)
        for count in (2, 1):
            text = processor.frame * count
            prompt, spans = vision.tokenize(text, [(noise, "low")] * count)
            self._inputs, _ = processor.process(text, [noise] * count, is_low=True)
            if list(prompt) == self._inputs["input_ids"][0].tolist():
                break
        else:
            raise ValueError("its processor does more to a prompt than spell out each image")
        self._takes_several = count > 1
        self._request = Request("images", prompt, max_tokens=_NUM_REPLY_TOKENS, images=spans)
        self.num_pages = 2 * pages_for(len(prompt) + _NUM_REPLY_TOKENS + 1)

    def vision(self, context_length: int, default_detail: Detail) -> StockVision:
        """For the prompts that have been found to work."""
        return self._new_vision(context_length, default_detail, takes_several=self._takes_several)

    def check(self, make_runner: Callable[[], Runner], tolerance: float) -> None:
        """The prompt is read in chunks, and answered, beside a sequence of text."""
        # The encoder stays as it is: many cast their inputs to the dtype that they were loaded in.
        text_model = nn.ModuleList([self._model.get_decoder(), self._model.get_output_embeddings()])
        with parity.in_float32(text_model):
            for span in self._request.images:
                span.image.encode()
            reply = self._stock.argmax(dim=1).tolist()
            parity.compare(self._run(make_runner(), reply), self._stock, tolerance)

    @cached_property
    def _stock(self) -> Tensor:
        model, request = self._model, self._request
        # In 16 bits, two images encoded together differ from each alone by more than is allowed.
        whole = Chunk(0, request.prompt, 0, (), True, images=request.images)
        features = ImageRows([whole], model.device)
        is_narrow = model.dtype != torch.float32

        def same_embeddings(_: Any, __: Any, arguments: dict[str, Any]) -> None:
            if is_narrow and arguments["inputs_embeds"].shape[1] > 1:
                arguments.update(features.edits(arguments))

        model.generation_config = GenerationConfig()
        with model.get_decoder().register_forward_pre_hook(same_embeddings, with_kwargs=True):
            reply = model.generate(
                **moved(self._inputs, model),
                max_new_tokens=_NUM_REPLY_TOKENS,
                output_logits=True,
                return_dict_in_generate=True,
            )
        return torch.cat(reply.logits)

    def _run(self, runner: Runner, reply: list[int]) -> Tensor:
        budget = min(len(self._request.prompt) // _NUM_STEPS + 2, parity.NUM_PAGES * PAGE_SIZE)
        pool = PagePool(self.num_pages, PAGE_SIZE, cache_prefixes=False)
        scheduler = Scheduler(pool, Limits(self.num_pages // 2 * PAGE_SIZE, 2, budget, 0))
        scheduler.add(Request("text", (0,)))
        scheduler.add(self._request)
        text_id = scheduler.waiting[0].id
        rows: list[Tensor] = []
        while step := scheduler.schedule():
            ids = [chunk.sequence_id for chunk in step.chunks if chunk.needs_logits]
            tokens = dict.fromkeys(ids, 0)
            for sequence_id, row in zip(ids, runner(step).logits, strict=True):
                if sequence_id != text_id:
                    tokens[sequence_id] = reply[len(rows)]
                    rows.append(row)
            scheduler.complete(step, StepResult(tokens))
            if len(rows) == len(reply):
                scheduler.abort_all()
        return torch.stack(rows)

"""Turns logits into tokens. All of a request's state is its own, so neighbours never affect it."""

import hashlib
import math
import secrets
from collections import Counter
from collections.abc import Sequence
from itertools import count

import numpy as np
import torch
from torch import Tensor

from xinf.engine.request import SamplingParams
from xinf.engine.step import Admission
from xinf.model.llm.transformers.kernels.paging import sent

_GREEDY_BELOW = 1e-5
_NUCLEUS_GUESS = 256  # most nuclei are smaller, and then the vocabulary need not be sorted


class Sampler:
    """One sequence's choices. They follow from its seed and tokens, so preemption loses nothing."""

    def __init__(self, admission: Admission) -> None:
        self._params = admission.sampling
        self._seed = secrets.randbits(64) if self._params.seed is None else self._params.seed
        self._prompt = set(admission.prompt)
        self._counts = Counter(admission.generated)
        self._draws = count(len(admission.generated))
        self._is_greedy = self._params.temperature < _GREEDY_BELOW

    def record(self, token: int) -> None:
        self._counts[token] += 1

    def perturb(self, logits: Tensor) -> None:
        """Change `logits`, [vocabulary], in place so that their maximum is the sampled token."""
        self._penalize(logits)
        if not self._is_greedy:
            logits.sub_(logits.max()).div_(self._params.temperature)
            logits.masked_fill_(logits < _cutoff(logits, self._params), -torch.inf)
            _add_noise(logits, self._uniform(torch.empty_like(logits)))

    @staticmethod
    def perturb_together(samplers: Sequence["Sampler"], logits: Tensor) -> None:
        """The same for [samplers, vocabulary], in few kernels and without reading any back."""
        for sampler, row in zip(samplers, logits, strict=True):
            sampler._penalize(row)
        if not (rows := [row for row, sampler in enumerate(samplers) if not sampler._is_greedy]):
            return
        params, index = [samplers[row]._params for row in rows], sent(rows, logits.device)
        scaled = logits[index]
        scaled.sub_(scaled.amax(1, keepdim=True))
        scaled.div_(_column([each.temperature for each in params], logits))
        scaled.masked_fill_(scaled < _cutoffs(scaled, params), -torch.inf)
        uniform = torch.empty_like(scaled)
        for row, own in zip(rows, uniform, strict=True):
            samplers[row]._uniform(own)
        _add_noise(scaled, uniform)
        logits.index_copy_(0, index, scaled)

    def _penalize(self, logits: Tensor) -> None:
        params, device = self._params, logits.device
        if params.logit_bias:
            tokens, biases = zip(*params.logit_bias, strict=True)
            logits[sent(tokens, device)] += sent(biases, device, logits.dtype)
        if params.repetition_penalty != 1:
            seen = sent([*self._prompt.union(self._counts)], device)
            old, penalty = logits[seen], params.repetition_penalty
            largest = torch.finfo(logits.dtype).max
            logits[seen] = torch.where(old > 0, old / penalty, old * penalty).clamp(max=largest)
        if self._counts and (params.presence_penalty or params.frequency_penalty):
            counts = sent([*self._counts.values()], device, logits.dtype)
            penalties = params.presence_penalty + params.frequency_penalty * counts
            logits[sent([*self._counts], device)] -= penalties

    def _uniform(self, out: Tensor) -> Tensor:
        digest = hashlib.blake2b(f"{self._seed} {next(self._draws)}".encode(), digest_size=8)
        generator = torch.Generator(out.device).manual_seed(int.from_bytes(digest.digest()))
        return out.uniform_(generator=generator)


def forbid(logits: Tensor, allowed: bytes) -> None:
    """Rule out, in place, each token whose bit is not set. Ids past the last bit have none."""
    bits = np.unpackbits(np.frombuffer(allowed, np.uint8), count=len(logits), bitorder="little")
    logits.masked_fill_(sent(bits == 0, logits.device, torch.bool), -torch.inf)


def _add_noise(logits: Tensor, uniform: Tensor) -> None:
    """The Gumbel-max trick.

    Unlike in a walk along the cumulative sum, rounding in other tokens cannot move the choice.
    """
    logits.sub_(uniform.clamp_(min=1e-20).log_().neg_().log_())


def _column(values: list[float], like: Tensor) -> Tensor:
    return sent(values, like.device, like.dtype)[:, None]


def _cutoffs(logits: Tensor, params: list[SamplingParams]) -> Tensor:
    """`_cutoff` for each row."""
    width = logits.shape[1]
    least = _column([math.log(each.min_p) if each.min_p else -math.inf for each in params], logits)
    if all(each.top_p == 1 and not each.top_k for each in params):
        return least
    counts = [min(each.top_k or width, width) for each in params]
    best = logits.topk(max(counts)).values
    last = sent(counts, logits.device)[:, None] - 1
    is_beyond = torch.arange(best.shape[1], device=logits.device) > last
    mass = best.masked_fill(is_beyond, -torch.inf).softmax(1).cumsum(1)
    top_p = _column([math.inf if each.top_p == 1 else each.top_p for each in params], logits)
    num_short = (mass < top_p).sum(1, keepdim=True)
    return best.gather(1, num_short.minimum(last)).maximum(least)


def _cutoff(logits: Tensor, params: SamplingParams) -> float:
    """The lowest logit that passes top_k, then top_p, then min_p. The highest logit is 0."""
    cutoff = -math.inf
    if 0 < params.top_k < len(logits):
        logits = logits.topk(params.top_k).values
        cutoff = float(logits[-1])
    if params.top_p < 1:
        total = logits.logsumexp(0)
        for size in (min(_NUCLEUS_GUESS, len(logits)), len(logits)):
            best = logits.topk(size).values
            num_short = int(((best - total).exp().cumsum(0) < params.top_p).sum())
            if num_short < size:
                cutoff = float(best[num_short])
                break
    return max(cutoff, math.log(params.min_p)) if params.min_p else cutoff

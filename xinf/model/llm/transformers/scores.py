"""Log probabilities of given tokens, from the model's own logits."""

from collections.abc import Sequence

import torch
from torch import Tensor

from xinf.engine.request import TokenScore

_ROWS_AT_ONCE = 32  # each is widened to float32 and copied once more


def score(logits: Tensor, token_ids: Sequence[int], num_top: int) -> list[TokenScore]:
    """`logits` is [tokens, vocabulary], and each row predicts its token."""
    chosen: list[float] = []
    top: list[tuple[tuple[int, float], ...]] = []
    targets = torch.tensor(token_ids, device=logits.device)[:, None]
    for rows, ids in zip(logits.split(_ROWS_AT_ONCE), targets.split(_ROWS_AT_ONCE), strict=True):
        logprobs = rows.log_softmax(-1, dtype=torch.float32)
        chosen += logprobs.gather(1, ids)[:, 0].tolist()
        values, indices = logprobs.topk(min(num_top, logprobs.shape[1]))
        pairs = zip(indices.tolist(), values.tolist(), strict=True)
        top += [tuple(zip(*pair, strict=True)) for pair in pairs]
    return [TokenScore(*fields) for fields in zip(token_ids, chosen, top, strict=True)]

"""Beam search: each beam is a context, and the beams of a step share one forward pass.

Usage: python beam_search.py UID TEXT
"""

import asyncio
import sys
from dataclasses import dataclass
from typing import Any

from xinf.client import AsyncContext, AsyncRESTfulClient


@dataclass(frozen=True)
class Beam:
    context: AsyncContext
    tokens: list[int]
    score: float
    likeliest: list[dict[str, Any]]  # of the tokens that could come next


async def grow(beam: Beam, choice: dict[str, Any], width: int) -> Beam:
    context = await beam.context.fork()
    [output] = await context.forward([choice["token"]], top_k=width)
    tokens = [*beam.tokens, choice["token"]]
    return Beam(context, tokens, beam.score + choice["logprob"], output["top"])


async def beam_search(prompt: AsyncContext, width: int, length: int) -> list[int]:
    """The likeliest `length` tokens that it finds. `prompt` is left as it was."""
    [output] = await prompt.forward(top_k=width)
    beams = [Beam(await prompt.fork(), [], 0.0, output["top"])]
    for _ in range(length):
        options = [(beam, choice) for beam in beams for choice in beam.likeliest]
        options.sort(key=lambda option: option[0].score + option[1]["logprob"], reverse=True)
        grown = await asyncio.gather(*(grow(*option, width) for option in options[:width]))
        await asyncio.gather(*(beam.context.delete() for beam in beams))
        beams = grown
    await asyncio.gather(*(beam.context.delete() for beam in beams))
    return beams[0].tokens


async def main(model: str, text: str) -> None:
    async with AsyncRESTfulClient() as client, await client.create_context(model) as prompt:
        await prompt.append(text)
        print(text + await prompt.detokenize(await beam_search(prompt, width=3, length=12)))


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    asyncio.run(main(*sys.argv[1:]))

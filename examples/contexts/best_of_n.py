"""Sample several answers from one prompt, at the same time, and keep the likeliest.

Usage: python best_of_n.py UID QUESTION
"""

import asyncio
import sys
from statistics import fmean
from typing import Any

from xinf.client import AsyncContext, AsyncRESTfulClient


async def sample(prompt: AsyncContext, seed: int, max_tokens: int) -> dict[str, Any]:
    async with await prompt.fork() as branch:
        return await branch.generate(max_tokens=max_tokens, seed=seed, logprobs=True)


async def best_of(prompt: AsyncContext, n: int, max_tokens: int = 32) -> list[tuple[float, str]]:
    """Each answer with the mean log probability of its tokens, the best first."""
    replies = await asyncio.gather(*(sample(prompt, seed, max_tokens) for seed in range(n)))
    return sorted(((fmean(each["logprobs"]), each["text"]) for each in replies), reverse=True)


async def main(model: str, question: str) -> None:
    async with AsyncRESTfulClient() as client, await client.create_context(model) as prompt:
        await prompt.append([{"role": "user", "content": question}])
        for score, text in await best_of(prompt, 4):
            print(f"{score:.2f} {text!r}")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    asyncio.run(main(*sys.argv[1:]))

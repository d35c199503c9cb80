"""Greedy decoding in fewer passes: guess that the text will repeat itself, and check the guess.

Usage: python prompt_lookup.py UID TEXT
"""

import sys

from xinf.client import Context, RESTfulClient

MATCH = 2  # tokens that must have occurred before
GUESS = 8


def guess(tokens: list[int]) -> list[int]:
    """What followed the latest earlier occurrence of the last few tokens."""
    for end in range(len(tokens) - 1, MATCH - 1, -1):
        if tokens[end - MATCH : end] == tokens[-MATCH:]:
            return tokens[end : end + GUESS]
    return []


def speculate(context: Context, num_tokens: int) -> tuple[list[int], int]:
    """The next `num_tokens` greedy tokens, and how many passes they took."""
    tokens, start, passes = context.describe()["tokens"], context.length, 0
    [output] = context.forward(top_k=1)
    while len(tokens) < start + num_tokens:
        sure = output["top"][0]["token"]
        trial = [sure, *guess([*tokens, sure])][: start + num_tokens - len(tokens)]
        outputs = context.forward(trial, positions=range(-len(trial), 0), top_k=1)
        kept = 1
        while kept < len(trial) and trial[kept] == outputs[kept - 1]["top"][0]["token"]:
            kept += 1
        if kept < len(trial):
            context.truncate(kept - len(trial))
        tokens, output, passes = tokens + trial[:kept], outputs[kept - 1], passes + 1
    return tokens[start:], passes


def main(model: str, text: str) -> None:
    with RESTfulClient() as client, client.create_context(model) as context:
        context.append(text)
        tokens, passes = speculate(context, 32)
        print(f"{context.detokenize(tokens)}\n[{len(tokens)} tokens in {passes} passes]")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])

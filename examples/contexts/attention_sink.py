"""Write more tokens than the KV cache holds: keep the first few and the latest, and drop the rest.

Models lean on their first tokens, and lose their way without them.

Usage: python attention_sink.py UID TEXT
"""

import sys
from collections.abc import Iterator

from xinf.client import Context, RESTfulClient

SINK = 4
WINDOW = 96
STRIDE = 32


def write(context: Context, num_tokens: int) -> Iterator[str]:
    end = context.length + num_tokens
    while context.length < end:
        if context.length > SINK + WINDOW:
            context.mask(hide=[range(SINK, context.length - WINDOW)], drop=True)
        count = min(STRIDE, end - context.length)
        yield context.generate(max_tokens=count, ignore_eos=True, temperature=0.7)["text"]


def main(model: str, text: str) -> None:
    with RESTfulClient() as client, client.create_context(model) as context:
        context.append(text)
        for piece in write(context, 300):
            print(piece, end="", flush=True)
        print(f"\n[{context.length} tokens, of which {context.computed_tokens} were computed]")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])

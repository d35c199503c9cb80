"""Printing. Results go to stdout and all else to stderr, and none of it can drive the terminal."""

import os
import sys
from collections.abc import Sequence

from xinf.errors import XinfError

_CONTROLS = {*range(0x20), *range(0x7F, 0xA0)} - {ord("\n"), ord("\t")}
_VISIBLE = {code: f"\\x{code:02x}" for code in _CONTROLS} | {ord("\r"): ""}


def printable(text: str) -> str:
    """`text` with its control characters spelled out. A model can be made to write any of them."""
    return text.translate(_VISIBLE)


def write(text: str) -> None:
    if sys.stdout is None:
        raise XinfError("Cannot write the output: stdout is closed.")
    try:
        sys.stdout.buffer.write(printable(text).encode(sys.stdout.encoding, "backslashreplace"))
        sys.stdout.buffer.flush()
    except OSError as cause:
        # Python flushes stdout again as it exits, and would report the same fault a second time.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise XinfError(f"Cannot write the output: {cause.strerror}.") from cause


def write_table(rows: Sequence[Sequence[str]]) -> None:
    """Plain columns that are never wrapped or cut, so that names can be copied or piped."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        write("  ".join(map(str.ljust, row, widths)).rstrip() + "\n")


def write_aside(text: str) -> None:
    """Part of a line that is not the result, such as a model's reasoning. Dim on a terminal."""
    is_styled = sys.stderr.isatty() and not os.environ.get("NO_COLOR")
    shown = f"\x1b[2m{printable(text)}\x1b[22m" if is_styled else printable(text)
    print(shown, end="", file=sys.stderr, flush=True)


def note(message: str) -> None:
    print(printable(message), file=sys.stderr, flush=True)


def error(message: str) -> None:
    note(f"Error: {' '.join(message.split())}")

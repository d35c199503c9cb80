"""Compiles a large grammar in a process of its own, before the model's process dares to.

llguidance recurses along a schema's references, so a long chain of them overflows the stack, and
some grammars take minutes. Neither can be caught in a thread.
"""

import resource
import signal
import subprocess
import sys
import threading
from functools import lru_cache

from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

TRIAL_SECONDS = 5  # of CPU time, so that the verdict does not depend on the load
_STACK_BYTES = 2**22  # half of what threads usually have, so that a pass leaves a margin


@lru_cache(maxsize=32)  # an agent sends the same tools with every turn
def why_unsafe(lark: str, vocab_size: int) -> str | None:
    """Ordinary errors are left for the real compilation to report."""
    command = [sys.executable, "-P", __file__, str(vocab_size), str(TRIAL_SECONDS)]
    trial = subprocess.run(command, input=lark.encode(), capture_output=True, check=False)
    if trial.returncode == -signal.SIGPROF:
        return f"it takes more than {TRIAL_SECONDS} seconds to compile"
    if trial.returncode < 0:
        return "it nests too deeply, counting the schemas that it refers to"
    trial.check_returncode()
    return None


class _Bytes:
    """A stand-in vocabulary: the bytes, and then special tokens for a grammar to name."""

    bos_token_id = None
    eos_token_id = 256

    def __init__(self, vocab_size: int) -> None:
        self.tokens = [bytes([byte]) for byte in range(256)]
        self.tokens += [b"\xff%d" % token_id for token_id in range(256, max(vocab_size, 257))]

    def __call__(self, text: bytes) -> list[int]:
        return list(text)


def _compile(lark: str, vocab_size: int) -> None:
    tokenizer = LLTokenizer(TokenizerWrapper(_Bytes(vocab_size)), slices=[])
    LLMatcher(tokenizer, LLMatcher.grammar_from_lark(lark), log_level=0).compute_bitmask()


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.setitimer(signal.ITIMER_PROF, float(sys.argv[2]))
    threading.stack_size(_STACK_BYTES)
    arguments = sys.stdin.buffer.read().decode(), int(sys.argv[1])
    threading.Thread(target=_compile, args=arguments).start()

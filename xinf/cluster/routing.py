"""Chooses among a model's replicas: the least loaded, unless one has the prompt in its cache."""

from collections import OrderedDict
from collections.abc import Mapping

from xinf.model.llm.chat import Chat, Image
from xinf.model.llm.generation import Prompt

AFFINITY_SLACK = 2  # how many more open requests than the least loaded a cache hit is worth
_PREFIX_CHARS = tuple(2**power for power in range(6, 18))
_IMAGE_REPEATS = 64
_PREFIXES_KEPT = 2**16


class Router:
    """Remembers where prompts went by hashes of their first 64, 128, 256... characters.

    That is a guess at what each replica has cached. A wrong one costs only a prefill.
    """

    def __init__(self) -> None:
        self._homes: OrderedDict[int, str] = OrderedDict()  # replica ids, by prefix
        self._turn = 0

    def choose(self, uid: str, prompt: Prompt, loads: Mapping[str, int]) -> str:
        """One of the replica ids in `loads`, which counts their open requests."""
        if len(loads) == 1:
            return next(iter(loads))
        least = min(loads.values())
        prefixes = _prefixes(uid, prompt)
        homes = (self._homes.get(prefix, "") for prefix in reversed(prefixes))
        limit = least + least // 4 + AFFINITY_SLACK
        chosen = next((home for home in homes if loads.get(home, limit + 1) <= limit), None)
        if chosen is None:
            tied = [replica_id for replica_id, load in loads.items() if load == least]
            self._turn += 1
            chosen = tied[self._turn % len(tied)]
        for prefix in prefixes:
            self._homes[prefix] = chosen
            self._homes.move_to_end(prefix)
        while len(self._homes) > _PREFIXES_KEPT:
            self._homes.popitem(last=False)
        return chosen


def _prefixes(uid: str, prompt: Prompt) -> list[int]:
    """Shortest first."""
    text = _outline(prompt) if isinstance(prompt, Chat) else prompt
    return [hash((uid, text[:length])) for length in _PREFIX_CHARS if length <= len(text)]


def _outline(chat: Chat) -> str:
    """In the order of most templates. An agent's turns may hold nothing but calls."""
    lines = [tool.name for tool in chat.tools]
    for message in chat.messages:
        lines += [part if isinstance(part, str) else _stand_in(part) for part in message.parts]
        lines += [call.arguments for call in message.tool_calls]
    return "\n".join(lines)


def _stand_in(image: Image) -> str:
    """About as long as the text that would cost as much to compute again."""
    return f"{hash((image.source, image.detail)):016x}" * _IMAGE_REPEATS

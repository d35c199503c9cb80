"""A replica's LoRA adapters, as they come and go while it serves."""

import asyncio
from collections.abc import Callable

from xinf.engine.engine import Engine


class AdapterShelf:
    """Lives on the event loop. `on_loss` hears the name of weights that have been let go."""

    def __init__(self, engine: Engine, on_loss: Callable[[str], None]) -> None:
        self._engine = engine
        self._on_loss = on_loss
        self._loading = asyncio.Lock()

    async def require(self, name: str, path: str) -> None:
        """Load it only if this replica was not yet ready when the others did."""
        if not self._has(name, path):
            async with self._loading:
                if not self._has(name, path):
                    await self._read(name, path)

    async def load(self, name: str, path: str) -> None:
        async with self._loading:
            await self._read(name, path)

    def unload(self, name: str) -> None:
        kept = dict(self._engine.adapters)
        if kept.pop(name, None):
            self._engine.use_adapters(kept)
            self._on_loss(name)

    def _has(self, name: str, path: str) -> bool:
        return name in self._engine.adapters and self._engine.adapters[name].path == path

    async def _read(self, name: str, path: str) -> None:
        assert self._engine.read_adapter is not None, "an engine of stages is given no adapter"
        adapter = await asyncio.to_thread(self._engine.read_adapter, name, path)
        self.unload(name)
        self._engine.use_adapters({**self._engine.adapters, name: adapter})

"""Downloads some of a checkpoint's tensors by byte ranges, into a file for each block."""

import json
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import requests
from filelock import FileLock

from xinf.errors import LaunchError
from xinf.model.blocks import FOLDER, Shard, by_block
from xinf.model.hubs import OnBytes, Remote, check_room

_MAX_HEADER_BYTES = 10**8  # the format's own limit
_PIECE_BYTES = 2**20
_THREADS = 8
_BREAKS = requests.ConnectionError, requests.exceptions.ChunkedEncodingError


@dataclass(frozen=True, slots=True)
class _Tensor:
    name: str
    dtype: str
    shape: list[int]
    file: str
    start: int  # in that file
    end: int


class BlockDownload:
    """Blocks that an earlier plan left on this host are kept."""

    def __init__(self, remote: Remote, names: list[str], shard: Shard, snapshot: Path) -> None:
        self._remote = remote
        self._folder = snapshot / FOLDER
        with ThreadPoolExecutor(_THREADS) as threads:
            listed = threads.map(partial(_list_tensors, remote), names)
            found = by_block({tensor.name: tensor for tensors in listed for tensor in tensors})
        self._blocks = {
            block: [replace(tensor, name=name) for name, tensor in found[block].items()]
            for block in shard.blocks()
        }
        self.num_bytes = sum(map(_size, self._blocks.values()))

    def run(self, on_bytes: OnBytes) -> None:
        self._folder.mkdir(exist_ok=True)
        for block, tensors in self._blocks.items():
            path = self._folder / f"{block}.safetensors"
            with FileLock(path.with_suffix(".lock")):  # another stage on this host may want it too
                if path.exists():
                    on_bytes(_size(tensors))
                else:
                    self._write(path, tensors, on_bytes)

    def _write(self, path: Path, tensors: list[_Tensor], on_bytes: OnBytes) -> None:
        check_room(_size(tensors), self._folder)
        unfinished = path.with_suffix(".incomplete")
        with unfinished.open("wb") as sink:
            sink.write(_header(tensors))
            for file, start, end in _runs(tensors):
                for piece in _read(self._remote, file, start, end):
                    on_bytes(sink.write(piece))
        unfinished.rename(path)


def _list_tensors(remote: Remote, file: str) -> list[_Tensor]:
    """In the order of the file."""
    length = int.from_bytes(b"".join(_read(remote, file, 0, 8)), "little")
    if not 0 < length <= _MAX_HEADER_BYTES:
        raise LaunchError(f"{file} of {remote.repo.id} is not a safetensors file.")
    header: dict[str, Any] = json.loads(b"".join(_read(remote, file, 8, 8 + length)))
    header.pop("__metadata__", None)
    tensors = (
        _Tensor(name, e["dtype"], e["shape"], file, *(8 + length + at for at in e["data_offsets"]))
        for name, e in header.items()
    )
    return sorted(tensors, key=lambda tensor: tensor.start)


def _header(tensors: list[_Tensor]) -> bytes:
    entries, offset = {}, 0
    for tensor in tensors:
        bounds = [offset, offset := offset + tensor.end - tensor.start]
        entries[tensor.name] = {
            "dtype": tensor.dtype,
            "shape": tensor.shape,
            "data_offsets": bounds,
        }
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def _runs(tensors: list[_Tensor]) -> list[tuple[str, int, int]]:
    """Neighbours in a file take one request."""
    runs: list[tuple[str, int, int]] = []
    for tensor in tensors:
        follows = bool(runs) and runs[-1][::2] == (tensor.file, tensor.start)
        runs.append((tensor.file, runs.pop()[1] if follows else tensor.start, tensor.end))
    return [run for run in runs if run[1] < run[2]]


def _read(remote: Remote, file: str, start: int, end: int) -> Iterator[bytes]:
    """A connection that breaks is opened again, for as long as each one brings something."""
    while start < end:
        asked_from = start
        headers = {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
        with remote.request(file, headers) as response, suppress(*_BREAKS):
            response.raise_for_status()
            at = start if response.status_code == 206 else 0  # a mirror may ignore the range
            for piece in response.iter_content(_PIECE_BYTES):
                yield (wanted := piece[start - at : end - at])
                at, start = at + len(piece), start + len(wanted)
                if start == end:
                    return
        if start == asked_from:
            raise LaunchError(f"The download of {file} broke off. Launch again, and it will go on.")


def _size(tensors: Iterable[_Tensor]) -> int:
    return sum(tensor.end - tensor.start for tensor in tensors)

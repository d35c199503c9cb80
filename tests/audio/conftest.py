from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

from tests.audio.clips import WHISPER


@pytest.fixture(scope="session")
def whisper_folder():
    return Path(snapshot_download(WHISPER, allow_patterns=["*.json", "*.txt", "*.safetensors"]))

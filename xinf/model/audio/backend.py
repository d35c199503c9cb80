"""Registers Whisper. The API process imports this, so the model is imported only by `load`."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from xinf.errors import InvalidRequestError
from xinf.model.backends import BUILT_IN, register_backend
from xinf.model.memory import Footprint, Grant
from xinf.model.spec import ModelSpec
from xinf.model.tasks import TaskBackend, TaskModel, TaskOptions


@dataclass(frozen=True)
class WhisperOptions(TaskOptions):
    max_queued_requests: int = 64  # each holds its file
    batch_size: int = 8  # windows, each from another request
    max_audio_seconds: int = 4 * 3600


@register_backend
class WhisperBackend(TaskBackend[WhisperOptions]):
    name = BUILT_IN
    kind = "audio"
    options_type = WhisperOptions
    aliases: ClassVar[Mapping[str, str]] = {"request_batch_size": "batch_size"}
    preload = ("xinf.model.audio.model",)

    def footprint(self, config: Mapping[str, Any], weight_bytes: int) -> Footprint:
        """This is asked before the weights are downloaded, which is the time to refuse."""
        if (architecture := config.get("model_type")) != "whisper":
            raise InvalidRequestError(
                f"Of speech models xinf runs only Whisper, and this is {architecture!r:.60}. "
                "Launch a Whisper checkpoint, such as whisper-large-v3-turbo.",
                param="model_name",
            )
        return super().footprint(config, weight_bytes)

    def cached_values(self, config: Mapping[str, Any]) -> int:
        """A window keeps a key and a value for each position of audio and text, in each layer."""
        audio: int = config.get("max_source_positions", 1500)
        text: int = config.get("max_target_positions", 448)
        width: int = config.get("decoder_layers", 4) * config.get("d_model", 384)
        return self.options.batch_size * 2 * (audio + text) * width

    def load(self, spec: ModelSpec, path: Path, grant: Grant) -> TaskModel:
        from xinf.model.audio.model import WhisperModel

        options, device = self.options, grant.device_kind
        dtype = options.dtype_on(device)
        model = WhisperModel(path, device, dtype, options.batch_size, options.max_audio_seconds)
        model.warm_up()
        return model

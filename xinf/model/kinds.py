"""The kinds of model, and how a model's own files show which it is."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from xinf.errors import LaunchError
from xinf.protocol.management import ModelType


@dataclass(frozen=True, slots=True)
class Kind:
    noun: str
    routes: str  # that call such a model
    abilities: tuple[str, ...] = ()  # that every such model has


KINDS: Mapping[ModelType, Kind] = {
    "LLM": Kind("a language model", "/v1/chat/completions or /v1/completions"),
    "embedding": Kind("an embedding model", "/v1/embeddings", ("embed",)),
    "rerank": Kind("a rerank model", "/v1/rerank", ("rerank",)),
    "audio": Kind(
        "an audio model", "/v1/audio/transcriptions or /v1/audio/translations", ("audio2text",)
    ),
}

# Encoders, which write no text. Saved without a head, they are of use only for their vectors.
_ENCODERS = frozenset(
    """
    albert bert camembert deberta deberta-v2 distilbert electra eurobert modernbert mpnet
    nomic-bert nomic_bert roberta xlm-roberta
    """.split()
)
_SPEECH = frozenset(
    """
    bark hubert moonshine parakeet_ctc seamless_m4t seamless_m4t_v2 speech_to_text speecht5 vits
    wav2vec2 wav2vec2-bert wav2vec2-conformer wavlm whisper
    """.split()
)

# Loaded as either of these, a model that another class saved would lose its own last stages.
_SAVED_AS: Mapping[str, ModelType] = {"SentenceTransformer": "embedding", "CrossEncoder": "rerank"}


def kinds_of(config: Mapping[str, Any], saved_as: str | None = None) -> tuple[ModelType, ...]:
    """What a model can be launched as, with the likeliest first.

    `saved_as` is the class of sentence-transformers that saved it, if one did.
    """
    head, architecture = str(config.get("architectures")), str(config.get("model_type"))
    able: tuple[ModelType, ...]
    if architecture in _SPEECH or "ForCTC" in head:
        able = ("audio",)
    elif "ForSequenceClassification" in head:
        able = ("rerank", "embedding")
    elif architecture in _ENCODERS and "CausalLM" not in head and "LMHead" not in head:
        able = ("embedding",)
    else:  # a decoder can be tuned to pool its states
        able = ("LLM", "embedding")
    if saved_as is None:
        return able
    if (first := _SAVED_AS.get(saved_as)) is None:
        raise LaunchError(
            f"The model was saved as a {saved_as:.60}, and xinf gives neither sparse vectors nor "
            "one for each token. Launch a dense embedder or a cross-encoder."
        )
    return (first, *(kind for kind in able if kind != first))

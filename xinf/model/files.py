"""Which of a repository's or a folder's files make up one model. It goes by their names alone."""

import re
from collections.abc import Collection, Iterable
from fnmatch import fnmatch

from xinf.errors import InvalidRequestError

AUTO = "auto"
# Four bits first, as llama.cpp and Ollama do, and then the nearest in quality.
PREFERRED = ("Q4_K_M", "Q4_K_S", "Q4_0", "MXFP4", "Q5_K_M", "Q5_0", "Q6_K", "Q8_0", "F16", "BF16")

_INDEX = "model.safetensors.index.json"
# Beside the weights that transformers reads: another precision, Mistral's own format, an adapter.
_OTHER_WEIGHTS = re.compile(r"(pytorch_)?model\.(fp|bf)\d+[.-]|consolidated|adapter_model")
_SETTINGS = ("*.json", "*.jinja", "*.model", "*.tiktoken", "merges.txt", "vocab.txt")
MODULES = "modules.json"  # lists the stages of a sentence-transformers model
_MODULE_FILE = re.compile(r"\d+_\w+/[^/]+")  # such as 1_Pooling/config.json
_PROJECTORS = ("F16", "BF16", "F32", "Q8_0")  # they are small, and suffer from quantizing
_PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_COMPANION = re.compile(r"mmproj|imatrix\.gguf|^(mtp|eagle3|dflash)[-/]", re.IGNORECASE)
_QUANTIZATION = re.compile(
    r"(?<![a-z0-9])(ud-)?([it]?q\d(_(\d|k|p|x{0,2}[sml]|nl))*|(bf|fp?)(16|32)|(mx|nv)fp4(_moe)?)"
    r"(?![a-z0-9])",
    re.IGNORECASE,
)


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def is_projector(name: str) -> bool:
    return is_gguf(name) and "mmproj" in name.lower()


def is_gguf_quantization(word: str) -> bool:
    return bool(_QUANTIZATION.fullmatch(word))


def quantization_in(name: str) -> str | None:
    """What a GGUF file's name says. It knows mixes, such as UD-Q4_K_XL, that the header cannot."""
    found = [match[0] for match in _QUANTIZATION.finditer(name)]
    return found[-1].upper() if found else None


def gguf_stem(name: str) -> str:
    return _PART.sub("", name)[: -len(".gguf")]


def gguf_parts(name: str) -> list[str]:
    """All the files of the model that this one belongs to, in order."""
    if not (part := _PART.search(name)):
        return [name]
    count = max(int(part[2]), 1)
    return [_PART.sub(f"-{number:05}-of-{part[2]}", name) for number in range(1, count + 1)]


def gguf_models(names: Iterable[str]) -> list[str]:
    """The first file of each. Vision projectors and draft heads are not models."""
    files = (name for name in names if is_gguf(name) and not _COMPANION.search(name))
    return sorted({_PART.sub(r"-00001-of-\2", name) for name in files})


def projector_for(model: str, names: Collection[str]) -> str | None:
    """The file that lets a GGUF model see images. Among several models, only its namesake."""
    own = _base_name(model)
    found = [name for name in names if is_projector(name)]
    found = [name for name in found if name.rpartition("/")[0] in ("", model.rpartition("/")[0])]
    named = [name for name in found if _base_name(name) == own]
    is_alone = all(_base_name(other) == own for other in gguf_models(names))

    def rank(name: str) -> tuple[int, str]:
        label = _label(quantization_in(name) or "")
        return _PROJECTORS.index(label) if label in _PROJECTORS else len(_PROJECTORS), name

    return min(named or (found if is_alone else ()), key=rank, default=None)


def _base_name(name: str) -> str:
    stem = _QUANTIZATION.sub("", gguf_stem(name).rpartition("/")[2]).lower()
    return re.sub("mmproj|[^a-z0-9]", "", stem)


def weight_files(names: Iterable[str]) -> list[str]:
    """One copy of the weights in transformers' format, of the files at a model's top level."""
    names = sorted(name for name in names if "/" not in name and not _OTHER_WEIGHTS.match(name))
    # The shards of an index can have any names, such as layers-0.safetensors or mtp.safetensors.
    patterns = "*.safetensors" if _INDEX in names else "model*.safetensors", "pytorch_model*.bin"
    kinds = ([name for name in names if fnmatch(name, pattern)] for pattern in patterns)
    return next(filter(None, kinds), [])


def needed_files(
    names: Collection[str], gguf: str | None, where: str, with_code: bool = False
) -> list[str]:
    """One GGUF model and its projector, or the settings, the tokenizer and one copy of the weights.

    The weights come last, so that a folder which has them is complete.
    """
    weights = weight_files(names)
    if gguf is None and weights and "config.json" in names:
        code = [name for name in names if with_code and name.endswith(".py") and "/" not in name]
        return _settings_files(names) + sorted(code) + _module_files(names) + weights
    if gguf is None and not gguf_models(names):
        raise InvalidRequestError(
            f"{where} is not a model: it needs a config.json with weights as safetensors or "
            "PyTorch files, or a GGUF file.",
            param="model_name",
        )
    parts = choose_gguf(names, gguf or AUTO, where)
    return [projector, *parts] if (projector := projector_for(parts[0], names)) else parts


def _settings_files(names: Iterable[str]) -> list[str]:
    top = sorted(name for name in names if "/" not in name)
    return [name for name in top if any(fnmatch(name, pattern) for pattern in _SETTINGS)]


def _module_files(names: Collection[str]) -> list[str]:
    """Of the stages that follow the network, such as its pooling. Each has a numbered folder."""
    folders: dict[str, list[str]] = {}
    for path in sorted(filter(_MODULE_FILE.fullmatch, names)) if MODULES in names else ():
        folder, name = path.split("/")
        folders.setdefault(folder, []).append(name)
    return [
        f"{folder}/{name}"
        for folder, held in folders.items()
        for name in _settings_files(held) + weight_files(held)
    ]


def choose_gguf(names: Collection[str], wanted: str, where: str) -> list[str]:
    """The parts of the one model that a quantization, a file's name or `AUTO` means."""
    models = gguf_models(names)
    if not models:
        raise InvalidRequestError(f"{where} has no GGUF file.", param="model_format")
    matches = _usual(models) if wanted == AUTO else _matching(models, wanted)
    if not matches:
        offered = dict.fromkeys(quantization_in(name) or name for name in models)
        raise InvalidRequestError(
            f"{where} has no GGUF file for {wanted}. Choose from {', '.join(offered):.2000}.",
            param="quantization",
        )
    # Some repositories hold the same model both whole and in parts.
    if len({gguf_stem(name).rpartition("/")[2].lower() for name in matches}) > 1:
        raise InvalidRequestError(
            f"{where} has several GGUF models. Give one of these as the quantization: "
            f"{', '.join(matches):.2000}.",
            param="quantization",
        )
    parts = gguf_parts(min(matches, key=len))
    if missing := next((part for part in parts if part not in names), None):
        raise InvalidRequestError(
            f"{where} lacks {missing}, which is one of the model's {len(parts)} parts.",
            param="model_name",
        )
    return parts


def _usual(models: list[str]) -> list[str]:
    return next(filter(None, (_matching(models, each) for each in PREFERRED)), models)


def _matching(models: list[str], wanted: str) -> list[str]:
    if not is_gguf(wanted):
        return [name for name in models if _label(quantization_in(name) or "") == _label(wanted)]
    # A template names the whole file, which may be in parts, in a subfolder, or in another case.
    stem = f"/{gguf_stem(wanted)}".lower()
    exact = [name for name in models if f"/{gguf_stem(name)}".lower() == stem]
    return exact or [name for name in models if f"/{gguf_stem(name)}".lower().endswith(stem)]


def _label(quantization: str) -> str:
    return re.sub("^FP", "F", quantization.upper())

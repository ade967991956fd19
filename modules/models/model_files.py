"""Which files make up a model."""

import json
import re
from collections.abc import Iterable
from pathlib import Path

from safetensors import SafetensorError, safe_open

from modules.errors import LoadError

Shape = tuple[int, ...]

# This matches the names of the tensors of image and audio encoders.
NOT_TEXT = re.compile(r"(vision|audio)_(tower|model|encoder)|visual\.|multi_modal_projector|\.connector\.")
QUANTISATION = re.compile(r"(?<![a-z0-9])(?:UD-)?(?:[IT]?Q\d\w*|B?F(?:16|32)|MXFP4\w*)(?![a-z0-9])", re.IGNORECASE)
# In the middle of a name, "MTP" and "imatrix" say what a whole model contains or how it was quantised.
_SIDE_FILE = re.compile(r"^(mtp|draft|dspark|imatrix)[-_.]|mmproj|eagle3|dflash", re.IGNORECASE)
# A string in a GGUF header follows its key after four bytes for its type and eight for its length.
_SIDE_HEADER = re.compile(
    rb"general\.type.{12}(adapter|imatrix|mmproj)"
    rb"|general\.architecture.{12}(clip|controlvector|dflash|eagle3|\w+[-_]assistant)",
    re.DOTALL,
)
_HEADER_BYTES = 512  # The converters write both of those keys first.
_PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)


def is_gguf(name: str | Path) -> bool:
    return str(name).lower().endswith(".gguf")


def gguf_parts(first: str) -> list[str]:
    """Returns the names of all parts of a split GGUF file, or only this name if the file is not split."""
    found = _PART.search(first)
    return [_PART.sub(rf"-{n:05}-of-\2", first) for n in range(1, int(found[2]) + 1)] if found else [first]


def gguf_models(names: Iterable[str]) -> list[str]:
    """Returns the GGUF names that are models, without side files or the later parts of a split file."""
    return [name for name in names if is_gguf(name) and not _is_side_file(name) and gguf_parts(name)[:1] == [name]]


def _is_side_file(name: str) -> bool:
    """Whether it is a vision projector, a head that drafts for another model, or an importance matrix."""
    path = Path(name.lower())
    is_matrix = "imatrix" in path.name and not QUANTISATION.search(path.name)
    return is_matrix or path.parent.name in ("mtp", "draft") or bool(_SIDE_FILE.search(path.name))


def gguf_models_in(folder: Path) -> list[str]:
    """Returns a folder's GGUF models. Headers are read too, since a side file may have any name."""

    def is_model(file: Path) -> bool:
        try:
            with file.open("rb") as opened:
                return not _SIDE_HEADER.search(opened.read(_HEADER_BYTES))
        except OSError:
            return True  # Loading it will say what is wrong.

    names = gguf_models(sorted(entry.name for entry in folder.iterdir()))
    return [name for name in names if (folder / name).is_file() and is_model(folder / name)]


def projectors(names: Iterable[str]) -> list[str]:
    """The mmproj files, with one in 16-bit floats first."""
    found = (name for name in names if is_gguf(name) and "mmproj" in Path(name).name.lower())
    return sorted(found, key=lambda name: (not re.search(r"(?<!b)f16", name.lower()), name))


def projector_for(model: str, names: Iterable[str]) -> str | None:
    """Returns an mmproj file that is named after this GGUF model, or else one that is named after no model."""

    def stem(name: str) -> str:
        noise = r"mmproj|model|\.gguf$|(?<![a-z0-9])(b?fp?\d\d|i?q\d\w*)|[\W_]"
        return re.sub(noise, "", Path(name).name.lower())

    fitting = [name for name in projectors(names) if stem(model).startswith(stem(name))]
    return max(fitting, key=lambda name: len(stem(name)), default=None)


def projector_of(model: Path, named: str | None) -> Path | None:
    """Returns the mmproj file that the user named, or else one beside the GGUF file."""
    if named:
        return Path(named)
    beside = projector_for(model.name, (each.name for each in model.parent.iterdir()))
    return model.with_name(beside) if beside else None


def is_encoder(model: Path) -> bool:
    """Whether the model embeds or classifies, and so cannot generate text."""
    try:
        architectures = str(read_json(model / "config.json").get("architectures"))
    except LoadError:
        return False
    return (model / "modules.json").is_file() or "ForSequenceClassification" in architectures


def only_gguf(names: list[str], place: str) -> str:
    choices = gguf_models(names)
    if not choices:
        raise LoadError(f"{place} holds no model: it needs a GGUF file, or a config.json and weights.")
    if len(choices) > 1:
        raise LoadError(f"{place} holds several GGUF files. Name one, as in {place}/{choices[0]}: {', '.join(choices)}")
    return choices[0]


def read_json(path: Path) -> dict[str, object]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise LoadError(f"{path} cannot be read: {error}") from None
    if not isinstance(content, dict):
        raise LoadError(f"{path} should hold a JSON object.")
    return content


def weight_files(model: Path) -> list[Path]:
    """The files that hold the weights of a folder or a GGUF file, whether they are all there or not."""
    if is_gguf(model) and not model.is_dir():
        return [model.with_name(name) for name in gguf_parts(model.name)]
    for suffix, stem in ((".safetensors", "model"), (".bin", "pytorch_model")):
        if (index := model / f"{stem}{suffix}.index.json").is_file():
            shards = read_json(index).get("weight_map")
            return [model / name for name in sorted(set(shards.values()))] if isinstance(shards, dict) else []
        if (model / f"{stem}{suffix}").is_file():
            return [model / f"{stem}{suffix}"]
    return sorted(model.glob("*.safetensors")) or sorted(model.glob("adapter_model.bin"))


def weight_file_bytes(model: Path) -> int:
    for file in (files := weight_files(model)):
        if not file.is_file():
            raise LoadError(f"{file} is missing; download the model again.")
    return sum(file.stat().st_size for file in files)


def tensor_shapes(file: Path) -> dict[str, Shape]:
    """Returns the shapes of a safetensors file's tensors, or nothing for a file of another format."""
    if file.suffix != ".safetensors":
        return {}
    try:
        with safe_open(file, "numpy") as tensors:
            return {name: tuple(tensors.get_slice(name).get_shape()) for name in tensors.keys()}  # noqa: SIM118
    except (SafetensorError, OSError) as error:
        raise LoadError(f"{file} is truncated or damaged ({error}); download it again.") from None

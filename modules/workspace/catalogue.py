"""Models that could be downloaded, and whether each would fit this machine."""

from collections.abc import Callable
from pathlib import PurePosixPath

import huggingface_hub as hub
import psutil
from huggingface_hub.utils import build_hf_headers

from modules.errors import BadRequest, LoadError
from modules.loaders.cards import DriverError, find_cards
from modules.loaders.hub import HubName, explaining_hub_errors, gguf_files, remote_files
from modules.loaders.layout import QUANTISATION, is_gguf
from modules.workspace.events import Json

_SUGGESTED = (  # with the size of the download in GB
    ("HuggingFaceTB/SmolLM2-360M-Instruct", 0.7, "Tiny and quick, for trying things out"),
    ("HuggingFaceTB/SmolLM2-1.7B-Instruct", 3.4, "Small, and fast enough on any laptop"),
    ("unsloth/Qwen3-4B-Instruct-2507-GGUF:Q4_K_M", 2.5, "A capable assistant for its size"),
    ("bartowski/Mistral-Nemo-Instruct-2407-GGUF:Q4_K_M", 7.5, "A favourite for fiction and role-play"),
    ("unsloth/Mistral-Small-3.2-24B-Instruct-2506-GGUF:Q4_K_M", 14.3, "Strong prose; slow without a GPU"),
    ("unsloth/Qwen3-30B-A3B-Instruct-2507-GGUF:Q4_K_M", 18.6, "A mixture of experts: large, yet quick on a CPU"),
)
_FOR_THE_SYSTEM = 2e9
TOO_LARGE = "Too large"


def _fitting() -> Callable[[float], str]:
    """From a model's bytes, to which a cache and the runtime are added."""
    try:
        on_cards = sum(card.total_bytes for card in find_cards())
    except DriverError:
        on_cards = 0
    in_all = on_cards + psutil.virtual_memory().total - _FOR_THE_SYSTEM
    return lambda size: next(
        verdict
        for verdict, room in (("Fits the GPU", on_cards), ("Fits", in_all), (TOO_LARGE, float("inf")))
        if 1.1 * size + 1e9 <= room
    )


def suggestions() -> list[Json]:
    """The largest few that fit."""
    fit = _fitting()
    found = [{"name": name, "size": 1e9 * gb, "about": about, "fit": fit(1e9 * gb)} for name, gb, about in _SUGGESTED]
    return [each for each in found if each["fit"] != TOO_LARGE][-4:]


def search(words: str) -> list[Json]:
    """What is already a repository's name or address comes first."""
    named = HubName.parse(words) if "/" in words else None
    query = {"search": named.repository if named else words.strip(), "sort": "downloads", "limit": "40"}
    try:  # `list_models` would try again for half a minute before it says that the machine is offline
        url = f"{hub.constants.ENDPOINT}/api/models"
        response = hub.get_session().get(url, params=query, headers=build_hf_headers(), timeout=15)
        models = response.raise_for_status().json()
    except Exception as error:  # the hub's client lets its transport's errors through
        if named is None:
            raise _unreachable(error) from None
        models = []
    writing = (None, "text-generation", "image-text-to-text", "text2text-generation", "translation", "summarization")
    found = {model["id"]: model.get("downloads") for model in models if model.get("pipeline_tag") in writing}
    first = {words.strip(): found.pop(named.repository, None)} if named else {}
    return [{"name": name, "downloads": downloads} for name, downloads in (first | found).items()]


def _unreachable(error: Exception) -> LoadError:
    status = getattr(getattr(error, "response", None), "status_code", None)
    problem = f"answered with the status {status}" if status else "cannot be reached; this machine seems to be offline"
    return LoadError(f"Hugging Face {problem}. The models on this machine still work.")


def downloads_of(name: str) -> list[Json]:
    """A repository's quantisations, the smallest first."""
    if (on_hub := HubName.parse(name)) is None:
        raise BadRequest("Name", "should be like owner/repository, or its address")
    stem, fit = on_hub.repository + (f"@{on_hub.revision}" if on_hub.revision else ""), _fitting()
    with explaining_hub_errors(on_hub.repository):
        files = remote_files(on_hub)
        choices = {f"{stem}/{first}": gguf_files(first, files) for first in on_hub.ggufs_among(list(files))}
        if not choices or (name.strip() == stem and any(file.endswith(".safetensors") for file in files)):
            choices[stem] = on_hub.wanted_files(list(files))
        sizes = {
            key: sum(files[part].size or files[part].described().size for part in parts if part in files)
            for key, parts in choices.items()
        }
    return [
        {"name": key, "label": _label(key) if is_gguf(key) else "Safetensors", "size": size, "fit": fit(size)}
        for key, size in sorted(sizes.items(), key=lambda entry: entry[1])
    ]


def _label(name: str) -> str:
    file = PurePosixPath(name).name
    return found[-1].upper() if (found := QUANTISATION.findall(file)) else file

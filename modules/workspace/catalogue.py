"""Models that could be downloaded, and whether each would fit this machine."""

import contextlib
from dataclasses import replace
from functools import cached_property
from pathlib import PurePosixPath

import huggingface_hub as hub
from huggingface_hub.utils import build_hf_headers

from modules.errors import BadRequest, LoadError
from modules.hardware.free_memory import total_bytes
from modules.hardware.gpus import DriverError, find_cards
from modules.hub import locating
from modules.hub.repositories import HubName, explaining_hub_errors, gguf_files, remote_files
from modules.loaders.options import LoadOptions
from modules.models.model_files import QUANTISATION, is_gguf
from modules.router.gpus import find_gpus_in_child
from modules.workspace.capacity import TOO_LARGE, Capacity
from modules.workspace.events import Json
from modules.workspace.suggestions import SUGGESTIONS, Suggestion, best_for


class Catalogue:
    def __init__(self, options: LoadOptions) -> None:
        self._options = options

    @cached_property
    def _for_gguf(self) -> Capacity:
        """The capacity for GGUF models. It is cached because asking llama.cpp for its GPUs takes a second."""
        options = self._options
        gpus = [] if options.device == "cpu" or options.gpu_layers == 0 else find_gpus_in_child()
        if (index := options.device_index) is not None:
            gpus = gpus[index : index + 1]
        return Capacity.with_gpus(total_bytes(), options.thread_count, gpus)

    @cached_property
    def _for_safetensors(self) -> Capacity:
        """The capacity for safetensors models. Only NVIDIA's GPUs count, since torch cannot use Vulkan."""
        cards = []
        with contextlib.suppress(DriverError):
            cards = [] if self._options.device == "cpu" else find_cards()
        return replace(self._for_gguf, vram_bytes=sum(card.total_bytes for card in cards))

    def suggestions(self) -> list[Json]:
        """Lists the suggested models that fit this machine, the smallest first."""
        rows = map(self._row, sorted(SUGGESTIONS, key=lambda each: each.size))
        return [row for row in rows if row["fit"] != TOO_LARGE]

    def best(self) -> Json | None:
        return None if (best := best_for(self._for_gguf)) is None else self._row(best)

    def _row(self, model: Suggestion) -> Json:
        return {
            "name": model.name,
            "label": model.label,
            "about": model.about,
            "size": model.size,
            "fit": self._for_gguf.verdict(model.size, model.token_bytes),
            "is_here": locating.find(model.name, self._options.model_dir) is not None,
            "is_best": model == best_for(self._for_gguf),
        }

    def downloads_of(self, name: str) -> list[Json]:
        """Lists a repository's quantisations, the smallest first."""
        return [
            {"name": key, "size": size}
            | (
                {"label": _label(key), "fit": self._for_gguf.verdict(size)}
                if is_gguf(key)
                else {"label": "Safetensors", "fit": self._for_safetensors.verdict(size)}
            )
            for key, size in sorted(_download_sizes(name).items(), key=lambda entry: entry[1])
        ]


def search(words: str) -> list[Json]:
    """Searches Hugging Face for models. If `words` is a repository's name or URL, that repository comes first."""
    named = HubName.parse(words) if "/" in words else None
    query = {"search": named.repository if named else words.strip(), "sort": "downloads", "limit": "40"}
    try:  # `list_models` is avoided because it retries for half a minute when the machine is offline.
        url = f"{hub.constants.ENDPOINT}/api/models"
        response = hub.get_session().get(url, params=query, headers=build_hf_headers(), timeout=15)
        models = response.raise_for_status().json()
    except Exception as error:  # The hub's client passes on whatever its HTTP library raises.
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


def _download_sizes(name: str) -> dict[str, int]:
    if (on_hub := HubName.parse(name)) is None:
        raise BadRequest("Name", "should be like owner/repository, or its address")
    stem = on_hub.repository + (f"@{on_hub.revision}" if on_hub.revision else "")
    with explaining_hub_errors(on_hub.repository):
        listed = remote_files(on_hub)
        choices = {f"{stem}/{first}": gguf_files(first, listed) for first in on_hub.ggufs_among(list(listed))}
        if not choices or (name.strip() == stem and any(file.endswith(".safetensors") for file in listed)):
            choices[stem] = on_hub.wanted_files(list(listed))
        return {
            key: sum(listed[part].size or listed[part].described().size for part in parts if part in listed)
            for key, parts in choices.items()
        }


def _label(name: str) -> str:
    file = PurePosixPath(name).name
    return found[-1].upper() if (found := QUANTISATION.findall(file)) else file

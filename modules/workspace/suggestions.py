"""The models that Tiller suggests, and the best of them for a machine."""

from typing import NamedTuple

from modules.workspace.capacity import FITS, FITS_THE_GPU, Capacity

_LARGEST_OFFERED = 25e9  # A larger download is too much to begin with one click.


class Suggestion(NamedTuple):
    label: str
    name: str
    size: float  # the download's size in bytes, with its vision projector
    token_bytes: float  # the size of the weights read per token, which is small for a mixture of experts
    about: str


# The models are ordered from the least capable to the most, judged by their sizes.
# fmt: off
SUGGESTIONS = (
    Suggestion("Qwen3.5 0.8B", "unsloth/Qwen3.5-0.8B-GGUF:Q4_K_M", 0.74e9, 0.5e9,
               "Tiny, for trying things out"),
    Suggestion("Qwen3.5 2B", "unsloth/Qwen3.5-2B-GGUF:Q4_K_M", 1.95e9, 1.3e9,
               "Small enough for an old laptop"),
    Suggestion("Qwen3.5 4B", "unsloth/Qwen3.5-4B-GGUF:Q4_K_M", 3.41e9, 2.7e9,
               "A capable assistant for its size"),
    Suggestion("Gemma 4 E4B", "unsloth/gemma-4-E4B-it-GGUF:Q4_K_M", 5.97e9, 3.0e9,
               "Google's model for laptops, in many languages"),
    Suggestion("Qwen3.5 9B", "unsloth/Qwen3.5-9B-GGUF:Q4_K_M", 6.60e9, 5.1e9,
               "An all-rounder that thinks and sees images"),
    Suggestion("Gemma 4 12B", "unsloth/gemma-4-12b-it-GGUF:Q4_K_M", 7.30e9, 7.1e9,
               "Google's mid-sized model, which also sees images"),
    Suggestion("gpt-oss 20B", "ggml-org/gpt-oss-20b-GGUF:MXFP4", 12.11e9, 2.6e9,
               "OpenAI's mixture of experts, for reasoning and tools"),
    Suggestion("Gemma 4 26B-A4B", "unsloth/gemma-4-26B-A4B-it-GGUF:UD-Q4_K_M", 18.14e9, 3.0e9,
               "A mixture of experts: large, yet it needs no large GPU"),
    Suggestion("Qwen3.5 35B-A3B", "unsloth/Qwen3.5-35B-A3B-GGUF:Q4_K_M", 22.92e9, 2.5e9,
               "Qwen's mixture of experts: large, yet it needs no large GPU"),
    Suggestion("Gemma 4 31B", "unsloth/gemma-4-31B-it-GGUF:Q4_K_M", 19.52e9, 18.3e9,
               "The largest Gemma, for a large GPU"),
    Suggestion("gpt-oss 120B", "ggml-org/gpt-oss-120b-GGUF:MXFP4", 63.39e9, 3.7e9,
               "OpenAI's large mixture of experts, for a workstation"),
)
# fmt: on


def best_for(machine: Capacity) -> Suggestion | None:
    """Returns the most capable model that generates quickly and leaves memory for other programs."""
    for each in reversed(SUGGESTIONS):
        is_quick = machine.verdict(each.size, each.token_bytes) in (FITS, FITS_THE_GPU)
        if is_quick and machine.leaves_room(each.size) and each.size <= _LARGEST_OFFERED:
            return each
    return None

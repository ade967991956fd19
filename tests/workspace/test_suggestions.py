"""The model that each kind of machine is offered."""

from types import SimpleNamespace

import pytest

from modules.hardware.gpus import Card
from modules.loaders.llama_cpp.gpus import Gpu
from modules.loaders.options import LoadOptions
from modules.workspace import catalogue

GIB = 1 << 30


def gpu(backend, gibibytes, is_integrated=False):
    return Gpu("A GPU", backend, 0, int(gibibytes * GIB), is_integrated)


@pytest.fixture
def catalogue_of(monkeypatch, tmp_path):
    def catalogue_of(memory, cores, gpus, **options):
        monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=memory * GIB))
        monkeypatch.setattr(catalogue, "find_gpus_in_child", lambda: gpus)
        return catalogue.Catalogue(LoadOptions(threads=cores, model_dir=str(tmp_path), **options))

    return catalogue_of


@pytest.mark.parametrize(
    ("memory", "cores", "gpus", "label"),
    [
        (2, 2, [], None),
        (4, 2, [], "Qwen3.5 0.8B"),
        (16, 2, [], "Qwen3.5 2B"),
        (8, 4, [], "Qwen3.5 4B"),
        (16, 8, [], "Gemma 4 E4B"),
        (31, 8, [], "Gemma 4 26B-A4B"),
        (128, 16, [], "Qwen3.5 35B-A3B"),  # The dense 31B would fit, and be slow.
        (8, 4, [gpu("CUDA0", 8)], "Gemma 4 12B"),
        (16, 6, [gpu("Vulkan0", 8)], "Gemma 4 26B-A4B"),  # Its experts lie in the main memory.
        (32, 6, [gpu("CUDA0", 8)], "Qwen3.5 35B-A3B"),
        (32, 8, [gpu("Vulkan0", 24)], "Gemma 4 31B"),
        (128, 8, [gpu("CUDA0", 12), gpu("CUDA1", 12)], "Gemma 4 31B"),
        (16, 8, [gpu("Vulkan0", 8, is_integrated=True)], "Gemma 4 E4B"),
        (8, 4, [gpu("MTL0", 5.3)], "Qwen3.5 4B"),
        (16, 4, [gpu("MTL0", 10.7)], "Gemma 4 12B"),
        (64, 8, [gpu("MTL0", 48)], "Qwen3.5 35B-A3B"),
    ],
)
def test_the_best_model(catalogue_of, memory, cores, gpus, label):
    assert (catalogue_of(memory, cores, gpus).best() or {}).get("label") == label


def test_the_list_says_what_is_slow_and_leaves_out_what_is_too_large(catalogue_of):
    fits = {row["label"]: row["fit"] for row in catalogue_of(32, 8, [gpu("Vulkan0", 12)]).suggestions()}
    labels = ("Gemma 4 12B", "Gemma 4 26B-A4B", "Gemma 4 31B", "gpt-oss 120B")
    assert [fits.get(label) for label in labels] == ["Fits the GPU", "Fits", "Fits, but slow", None]


@pytest.mark.parametrize("options", [{"device": "cpu"}, {"gpu_layers": 0}])
def test_a_card_that_the_flags_leave_idle_does_not_count(catalogue_of, options):
    assert catalogue_of(16, 8, [gpu("CUDA0", 24)], **options).best()["label"] == "Gemma 4 E4B"


@pytest.mark.parametrize(
    ("gpus", "cards", "fits"),
    [
        ([gpu("Vulkan0", 8)], [], ["Fits the GPU", "Fits"]),
        ([], [Card("RTX", 580, 8.6, 8 * GIB, 0)], ["Fits", "Fits the GPU"]),
    ],
)
def test_a_card_counts_only_for_the_loader_that_reaches_it(catalogue_of, monkeypatch, gpus, cards, fits):
    monkeypatch.setattr(catalogue, "find_cards", lambda: cards)
    monkeypatch.setattr(catalogue, "_download_sizes", lambda _: {"a/b/m-Q8_0.gguf": 2e9, "a/b": 4e9})
    assert [row["fit"] for row in catalogue_of(16, 8, gpus).downloads_of("a/b")] == fits

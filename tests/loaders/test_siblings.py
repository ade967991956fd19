"""The draft model that comes with no flag."""

import os
import shutil

import pytest

from benchmarks.support.models import vocabulary_metadata, write_gguf, write_tiny
from modules.errors import LoadError
from modules.hub import repositories
from modules.loaders.opening import open_model
from modules.loaders.options import LoadOptions
from modules.loaders.siblings import open_draft_model
from tests.support.servers import MODEL


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("tiny"), "llama")


@pytest.fixture
def models(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(repositories, "downloaded_models", list)
    os.truncate(write_gguf(tmp_path / "large.gguf", tiny, "Q8_0"), 1 << 30)
    return tmp_path


def info_of(models, opener=open_model, **options):
    options = LoadOptions(**{"model": "large.gguf", "model_dir": str(models), "device": "cpu", **options})
    main = open_model(options.changed({"model": "large.gguf"}))
    draft = open_draft_model(opener, options, main)
    assert main.info.draft_model == (draft and draft.info.name)
    return main.info


def test_a_sibling_on_disk_is_used_and_a_stranger_is_not(models, tiny):
    tokens = vocabulary_metadata(tiny)["tokenizer.ggml.tokens"]
    write_gguf(models / "stranger.gguf", tiny, "Q4_0", {"tokenizer.ggml.tokens": tokens[:300] + tokens[:299:-1]})
    (models / "broken.gguf").write_bytes(b"GGUF")
    alone = info_of(models)
    assert (alone.draft_model, alone.missing_draft_model) == (None, MODEL)
    shutil.copytree(tiny, models / "small")
    helped = info_of(models)
    assert (helped.draft_model, helped.missing_draft_model) == ("small", None)


@pytest.mark.parametrize("options", [{"draft_model": "None"}, {"speculate": "off"}])
def test_turning_it_off(models, tiny, options):
    shutil.copytree(tiny, models / "small")
    info = info_of(models, **options)
    assert info.draft_model is info.missing_draft_model is None


def test_the_default_model_brings_its_own(models):
    assert info_of(models, model=None).draft_model == MODEL


def test_only_a_named_draft_model_can_fail_a_load(models, caplog):
    def offline(_):
        raise LoadError("The hub cannot be reached.")

    assert info_of(models, offline, model=None).draft_model is None and "passed over" in caplog.text
    with pytest.raises(LoadError, match="cannot be reached"):
        info_of(models, offline, draft_model=MODEL)

"""Which flags let a start go back to the last model."""

import pytest

from benchmarks.support.scripted import write_folder
from benchmarks.support.services import services_for
from modules.workspace.last_model import last_model
from tests.support.mock_hub import mock_hub
from tests.support.servers import REAL, Server, wait_until


@pytest.fixture
def folder(tmp_path):
    write_folder(tmp_path / "models/last")
    services_for(tmp_path).preferences.set("last_model", "last")
    return tmp_path


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("draft_model", "none"),
        ("draft_model", "None"),
        ("quantize", "none"),
        ("quantize", "int8"),
        ("loader", "gguf"),
        ("lora", ""),
    ],
)
def test_a_flag_that_names_no_model_applies_to_the_last_one(folder, option, value):
    options = last_model(services_for(folder, f"--{option.replace('_', '-')}", value))
    assert (options.model, getattr(options, option)) == ("last", value)


@pytest.mark.parametrize("flag", ["--model", "--lora", "--mmproj", "--draft-model"])
def test_a_flag_that_names_a_models_files_does_not(folder, flag):
    assert last_model(services_for(folder, flag, "other")) is None


@pytest.mark.slow
def test_a_server_without_a_draft_model_loads_the_last_model(folder):
    with Server(folder, "--draft-model", "none", page=True) as server:
        assert server.http.get("/v1/internal/model/info").json()["model_name"] == "last"


@pytest.mark.slow
def test_the_page_stays_when_the_default_model_cannot_be_had(tmp_path):
    with mock_hub() as hub:  # it has no SmolLM2
        environment = hub.environment | {"HF_HUB_CACHE": str(tmp_path / "cache")}
        with Server(tmp_path, command=REAL, page=True, env=environment, waits=False) as server:
            wait_until(lambda: "The default model could not be loaded" in server.log, 60)
            status = server.http.post("/ui/model/status").json()
            assert status["state"] == "failed" and status["wants_offer"]

import json

import pytest

from modules.errors import BadRequest, StorageError
from modules.settings import Settings
from modules.store.presets import Presets, parse_preset
from tests.support.servers import ROOT

CLEAN = "temperature: 0.7\ntop_k: 40\ndo_sample: true\nsampler_priority: [top_k, temperature]\nstop: [café]\n"
EXPECTED = {
    "temperature": 0.7,
    "top_k": 40,
    "do_sample": True,
    "sampler_priority": ["top_k", "temperature"],
    "stop": ["café"],
}


@pytest.fixture
def presets(tmp_path):
    return Presets(ROOT / "presets", tmp_path / "presets", lambda: Settings)


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.encode(),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        'Temperature: "0.7"\nTOP-K: "40"\nDo Sample: Yes\nsampler_priority: Top_K, temperature\nstop: café'.encode(),
        "temp: 7e-1\ntop_k: 40.0\ndo_sample: 1\nsampler_priority: |-\n top_k\n temperature\nstop: [café]".encode(),
        json.dumps(EXPECTED, indent="\t").encode(),
    ],
)
def test_files_as_people_save_them(data):
    preset = parse_preset(data, "p.yaml", Settings)
    assert (preset.fields, preset.warnings) == (EXPECTED, [])


def test_sillytavern_preset():
    theirs = {
        "temp": 0.9,
        "rep_pen": 1.1,
        "rep_pen_slope": 1,
        "dynatemp": False,
        "min_temp": 0,
        "genamt": 200,
        "max_length": 8192,
    }
    theirs |= {
        "dry_sequence_breakers": '["\\n", ":"]',
        "json_schema": {},
        "samplers": ["top_k"],
        "skew": 0,
        "ignore_eos_token": True,
    }
    theirs |= {
        "banned_tokens": '[1, 2]\n"a shiver"',
        "logit_bias": [{"text": "[7]", "value": -2}, {"text": "word", "value": 1}],
    }
    preset = parse_preset(json.dumps(theirs).encode(), "p.json", Settings)
    assert preset.fields == {
        "temperature": 0.9,
        "repetition_penalty": 1.1,
        "dynamic_temperature": False,
        "dynatemp_low": 0,
        "max_tokens": 200,
        "dry_sequence_breakers": ["\n", ":"],
        "json_schema": {},
        "ban_eos_token": True,
        "custom_token_bans": [1, 2],
        "banned_strings": ["a shiver"],
        "logit_bias": {"7": -2, "word": 1},
    }
    assert not preset.warnings


def test_a_misspelt_key_gets_a_suggestion():
    assert "did you mean temperature" in parse_preset(b"temprature: 1", "p.yaml", Settings).warnings[0]


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "empty"),
        (b"- 1", "should hold"),
        (b"a: [", "not valid"),
        (b"top_p: 0,9", "top_p"),
        (b"tiller_preset: 2", "newer"),
        (b"a: &x [1]\nb: *x", "aliases"),
    ],
)
def test_a_bad_file_is_named(data, words):
    with pytest.raises(StorageError, match=f"p.yaml.*{words}"):
        parse_preset(data, "p.yaml", Settings)


def test_shipped_presets_are_clean(presets):
    assert len(presets.names()) == 6
    assert all(presets.read(name).fields and not presets.read(name).warnings for name in presets.names())


def test_saving_and_importing_overwrite_nothing_else(presets, tmp_path):
    presets.save("balanced", EXPECTED)
    assert presets.read("Balanced").fields == EXPECTED
    assert (tmp_path / "presets/balanced.yaml").read_text(encoding="utf-8").startswith("tiller_preset: 1\n")
    assert presets.import_file(b'{"temp": 2}', "Balanced.json")[0] == "Balanced 2"
    assert presets.read("Balanced").fields == EXPECTED
    for name in ("../x", "a\\b", "", "CON", ".hidden"):
        with pytest.raises(BadRequest, match="plain name"):
            presets.save(name, {})


def test_a_master_export_with_kobolds_order():
    export = {"instruct": {"name": "x"}, "preset": {"Temp": 0.5, "sampler_order": [6, 0, 1, 3, 4, 2, 5]}}
    preset = parse_preset(json.dumps(export).encode(), "master.json", Settings)
    order = ["repetition_penalty", "top_k", "top_a", "tfs", "typical_p", "top_p", "temperature"]
    assert preset.fields == {"temperature": 0.5, "sampler_priority": order} and preset.warnings == []


def test_a_file_with_no_setting_is_not_imported(presets):
    with pytest.raises(StorageError, match=r"package\.json holds no setting"):
        presets.import_file(b'{"name": "app", "version": "1.0"}', "package.json")
    assert presets.import_file(b"tiller_preset: 1", "Plain.yaml")[0] == "Plain" and "package" not in presets.names()


def test_the_makers_preset_gives_way_to_a_saved_one(tmp_path):
    presets = Presets(ROOT / "presets", tmp_path, lambda: Settings, lambda: {"top_k": 20})
    assert presets.read("recommended").fields == {"top_k": 20} and "Recommended" in presets.names()
    presets.save("Recommended", {"top_k": 5})
    assert presets.read("Recommended").fields == {"top_k": 5} and presets.names().count("Recommended") == 1

"""Whole words, patterns, soft bans, their lists, and biases for text."""

import json
import random
import re

import pytest

from benchmarks.support.engines import Driver, random_settings
from benchmarks.support.scripted import ScriptedLoader, script
from modules.errors import BadRequest, StorageError
from modules.sampling.records import Reporting
from modules.store.ban_lists import BanLists
from modules.text.ban_lines import BanTable, phrases_of, quoted
from modules.text.ban_scanner import BanScanner, Scan


def found_in(text, *lines):
    """Where the first match begins."""
    scanner, scan = BanScanner(BanTable([phrases_of(lines)]), lambda _: 0.5), Scan()
    for place, character in enumerate(text):
        scan, found = scanner.feed(scan, character, place)
        if found is not None:
            return found
        assert place - (place if scan.held is None else scan.held) <= 200
    return scan.pending


@pytest.mark.parametrize(
    ("line", "text", "place"),
    [
        ("ash", "washed ashore", None),
        ("ash", "the ASH, and", 4),
        ("ash", "the ash", 4),
        ("a  testament to", "is A\n testament to it", 3),
        ("didn't", "he didn’t go", 3),
        ("straße", "die STRASSE.", 4),
        ("灯台", "その灯台は", 2),
        ("—", "a—b", 1),
        ("shiver*", "she shivered.", 4),
        ("*ly", "the fly, softly", 4),
        ("*ly", "the lyre", None),
        ("not *, but", "It was not a cat at all, but a dog", 7),
        ("not *, but *", "knot a cat, but", None),
        ("not *, but", "It was not a cat. Or so, but", None),
        ("not *, but", "not " + "very " * 100 + "old, but", None),
        ("not *, but", "not " * 100 + "old, but", 396),
        ("not *, but", "not" + " " * 500, None),
        ("it wasn't *. It was", "It wasn't fear. It was hope", 0),
        ("(his|her) (own|) breath", "in her breath", 3),
        ('"*smiles*"', "he smiles", None),
        ('"*smiles*",', "he *smiles*", 3),
        ("ash ~ 0.4", "ash.", 0),
        ("ash ~ 60%", "ash.", None),
        ("# ash", "# ash.", None),
    ],
)
def test_what_a_line_means(line, text, place):
    assert found_in(text, line) == place


def test_patterns_agree_with_regular_expressions():
    rng, parts = random.Random(0), {"a": "a", "ab": "ab", "b*": r"b\w*", "*a": r"\w*a", "a * b": r"a [^.]+ b"}
    for _ in range(500):
        lines = [rng.sample(sorted(parts), rng.randint(1, 2)) for _ in range(2)]
        text = " ".join(rng.choices(["a", "b", "ab", "ba", "c", "b.", "cc"], k=6))
        pattern = "|".join(rf"\b{' '.join(map(parts.get, line))}\b" for line in lines)
        assert (found_in(text, *map(" ".join, lines)) is None) == (re.search(pattern, text) is None), (lines, text)


@pytest.mark.parametrize("line", ["*", "(a|)", "a ~ 7", "/a+/i", "x" * 201, "(a|b)" * 9])
def test_a_wrong_line_is_named(scripted, line):
    error = scripted.http.post("/v1/completions", json={"prompt": "a", "bans": ["fine", line]}).json()["error"]
    assert error["param"] == "bans" and "line 2" in error["message"]


def test_no_reply_holds_a_banned_word_however_it_ends():
    rng, driver, fired = random.Random(0), Driver(ScriptedLoader()), 0
    for _ in range(150):
        fields = random_settings(rng) | {"bans": ["sea", "a * wind", "é*"], "token_healing": False}
        plain, drafted = (driver.text("x ", **fields | {"speculate": each}) for each in ("off", "jacobi"))
        banned = re.compile(r"\b(sea|a [^.\n]+ wind|é\w*)\b", re.IGNORECASE)
        assert plain == drafted and not banned.search(plain), fields
        fired += bool(banned.search(driver.text("x ", **fields | {"bans": []})))
    assert fired > 50


def test_a_word_may_go_on_from_the_prompt_and_end_at_the_end():
    driver = Driver(ScriptedLoader())
    choice = script(rows=[{"red": 0.99, " fox": 0.01}])
    assert driver.text(choice, bans=["red"], do_sample=False) == " fox"
    assert driver.text(choice + "ba", bans=["red"], do_sample=False) == "red"
    assert driver.text(script("red", "flower"), bans=["red"]) == "redflower"
    page = {"bans_see_prompt": True}
    [record] = driver.run(
        choice + " bar ", page | {"reporting": Reporting(0)}, bans=["bar red"], do_sample=False
    ).records
    assert [text for _, text in record.taken_back] == ["red"]
    assert len(driver.run(script(" fox") + " red", page, bans=["red"]).tokens) == 1


def test_a_soft_ban_makes_a_phrase_rarer():
    driver, prompt = Driver(ScriptedLoader()), script(rows=[{" fox": 0.5, " rose": 0.5}])
    foxes = sum(driver.text(prompt, bans=["fox ~ 0.2"], seed=seed) == " fox" for seed in range(400))
    assert 25 < foxes < 60


@pytest.mark.parametrize("setting", ["bans", "banned_strings"])
def test_100_000_phrases(scripted, setting):
    phrases, prompt = [f"phrase {n}" for n in range(99_999)], script(rows=[{" fox": 0.99, " rose": 0.01}])
    assert scripted.text(prompt, **{setting: [*phrases, "fox"]}, do_sample=False) == " rose"
    assert scripted.http.post("/v1/completions", json={"prompt": "a", setting: ["a"] * 100_001}).status_code == 400


def test_repeats_count_toward_the_limit(scripted):
    body = {"prompt": "a", "bans": ["(a|b|c|d)" * 4] * 100_000}
    error = scripted.http.post("/v1/completions", json=body).json()["error"]
    assert error["param"] == "bans" and "line 782 passes the limit of 200,000" in error["message"]


def test_the_strictest_of_a_phrases_repeats_holds():
    table = BanTable([phrases_of(["oak ~ 0.5", "ash ~ 0.5", "Oak ~ 0.25", '""']), phrases_of(["ash", "oak ~ 0.75"])])
    assert [(table[index], table.chances[index]) for index in range(len(table))] == [("ash", 0), ("oak", 0.25)]


def test_a_list_is_a_file_that_requests_name(scripted):
    (scripted.folder / "bans").mkdir()
    prompt = script(rows=[{" fox": 0.9, " rose": 0.09, " more": 0.01}])
    for lines, expected in (("\ufeffFOX\r\n", " rose"), ("fox\nrose", " more")):
        (scripted.folder / "bans/Mine.TXT").write_text(lines, encoding="utf-8")
        assert scripted.text(prompt, ban_lists=["mine", "Cliches"], do_sample=False) == expected
    error = scripted.http.post("/v1/completions", json={"prompt": "a", "ban_lists": "Mines"}).json()["error"]
    assert error["param"] == "ban_lists" and "did you mean Mine?" in error["message"]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (["ash", "*sighs*"], {"ash": 0, "*sighs*": 0}),
        ([["ash", 0.25], ["oak", "0.5"], ["elm", 31]], {"ash": 0.25, "oak": 0.5, "elm": 0}),
        ({"ash": 0.25}, {"ash": 0.25}),
        ({"banned_strings": ["a ~", "# b"]}, {"a ~": 0, "# b": 0}),
    ],
)
def test_other_apps_lists(tmp_path, content, expected):
    lists = BanLists(tmp_path)
    name, _ = lists.import_file(json.dumps(content).encode("utf-16"), "Slop.JSON")
    assert dict(phrases_of(lists.text(name).split("\n"))) == expected
    assert lists.table((), [name]) is lists.table((), ["slop"])


def test_a_damaged_list_is_named_and_nothing_is_lost(tmp_path):
    lists = BanLists(tmp_path)
    for name, data in {"a.json": b"[1]", "b.txt": b"", "c.txt": b"ok\n*", "d.txt": b"# tiller_bans: 2\nx"}.items():
        with pytest.raises(StorageError, match=name):
            lists.import_file(data, name)
    with pytest.raises(BadRequest, match="line 1"):
        lists.write("Cliches", "*")
    with pytest.raises(BadRequest, match="2,001 with a star"):
        lists.table([f"a{n}*" for n in range(2001)], ())
    assert lists.names() == ["Cliches"] and not lists.is_saved("cliches")


def test_a_bias_for_text(real):
    prompt, greedy = "The capital of France is", {"max_tokens": 4, "do_sample": False}
    [paris] = real.http.post("/v1/internal/encode", json={"text": " Paris"}).json()["tokens"]
    by_id, by_text = (real.text(prompt, logit_bias={key: -100}, **greedy) for key in (str(paris), "Paris"))
    assert "Paris" in real.text(prompt, **greedy) and by_id == by_text and "Paris" not in by_text
    assert real.text(prompt, logit_bias={" Zephyrine": 50}, **greedy).startswith(" Zephyrine")
    kept = real.text("The Empire State Building is in New", logit_bias={"New York": -100, "New Year": -100}, **greedy)
    assert not kept.startswith(" York")


@pytest.mark.parametrize("line", ["(his|her breath", "suddenly ~ often", r"\bash\b"])
def test_a_likely_slip_is_named_unless_it_is_quoted(line):
    with pytest.raises(ValueError, match="double quotes"):
        phrases_of([line])
    assert phrases_of([quoted(line)]) == [(line, 0)]

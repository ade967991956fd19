"""Two tabs' changes to one text, and the comparison of a passage with its rewrite."""

import random
import time

import pytest

from modules.text.alignment import align
from modules.text.splices import LINES, merge, word_differences

SCRIPTS = {  # few different words, so that most of them repeat
    "Japanese": (list("今日は晴れです明雨のがにをた、"), "", "。"),
    "Thai": (["วัน", "นี้", "ฝน", "ตก", "มาก", "ไม่", "ดี"], "", "ฯ"),
    "English": (["the", "a", "fox", "sea", "red", "ran", "to", "and", "of"], " ", ". "),
}


@pytest.mark.parametrize(
    ("base", "theirs", "mine", "expected"),
    [
        ("今日は晴れです。明日は雨です。", "今日は曇りです。明日は雨です。",
         "今日は晴れです。明日は雪です。", "今日は曇りです。明日は雪です。"),
        ("雨です。", "雨です。寒いです。", "雨です。傘がいる。", "雨です。寒いです。傘がいる。"),
        ("\u3000雨。", "\u3000雨。\n\u3000風。", "\u3000雨。\n\u3000雪。", "\u3000雨。\n\u3000風。\n\u3000雪。"),
        ("วันนี้ฝนตก", "เมื่อวานฝนตก", "วันนี้ฝนตกหนัก", "เมื่อวานฝนตกหนัก"),
        ("    One two.", "    Uno two.", "    One dos.", "    Uno dos."),
        ("One two.", "\tOne two.", "Uno two.", "\tUno two."),
        ("\tOne two.", "One two.", "\tOne two. Three.", "One two. Three."),
        ("a b", "a\n\nb", "a x b", "a\n\nx b"),
        ("a b", "x b", "a\n\nb", "x\n\nb"),
        ("a", "a\nb", "a\nc", "a\nb\nc"),
        ("a\nb", "a", "a\nb\nc", "a\nc"),
        ("", "A sailor.", "A cook.", "A sailor. A cook."),
        ("a z", "a he z", "a the z", "a he the z"),
    ],
)  # fmt: skip
def test_both_changes_stand_once_with_their_own_spacing(base, theirs, mine, expected):
    assert merge(base, theirs, mine) == expected
    assert merge(base, expected, mine) == merge(base, expected, theirs) == expected


@pytest.mark.parametrize(
    ("base", "theirs", "mine", "expected"),
    [
        ("wolf", "wolf\nred fox", "wolf\nred", "wolf\nred fox\nred"),
        ("", "fox", "foxes", "fox\nfoxes"),
        ("wolf\n", "wolf\n狐\n", "wolf\n狼", "wolf\n狐\n狼"),
        ("red fox\nhen", "red wolf\nhen", "grey fox", "red wolf\ngrey fox"),
    ],
)
def test_lines_are_merged_whole(base, theirs, mine, expected):
    assert merge(base, theirs, mine, LINES) == merge(base, expected, mine, LINES) == expected


def sentence(rng, script, number):
    words, space, stop = SCRIPTS[script]
    return space.join([f"<{number}>", *rng.choices(words, k=rng.randint(3, 9)), f"<{number}>"]) + stop


def story(rng, script, length, edits):
    """A text, two edits of different sentences of it, and the text with both."""
    starts = [rng.choice(["", "", "\n", "\n    ", "\u3000"]) for _ in range(length)]
    base = [sentence(rng, script, number) for number in range(length)]
    theirs, mine, both = list(base), list(base), list(base)
    for turn, number in enumerate(rng.sample(range(length), edits)):
        (theirs, mine)[turn % 2][number] = both[number] = sentence(rng, script, number)
    return ["".join(map(str.__add__, starts, each)) for each in (base, theirs, mine, both)]


@pytest.mark.parametrize("script", SCRIPTS)
def test_edits_of_different_sentences_give_exactly_the_text_with_both(script):
    rng = random.Random(script)
    for _ in range(400):
        base, theirs, mine, both = story(rng, script, length := rng.randint(2, 6), rng.randint(2, length))
        assert merge(base, theirs, mine) == merge(base, mine, theirs) == both
        assert merge(base, both, mine) == both  # the answer was lost, and the edit is sent again


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_comparison_holds_both_texts(script):
    rng = random.Random(script)
    for _ in range(300):
        old, _, _, new = story(rng, script, 3, rng.randint(0, 3))
        pieces = word_differences(old, new)
        assert "".join(text for kind, text in pieces if kind != "removed") == new
        assert "".join("".join(text for kind, text in pieces if kind != "added").split()) == "".join(old.split())


def test_a_comparison_of_unspaced_text_marks_only_what_changed():
    pieces = [("kept", "今日は"), ("removed", "晴れ"), ("added", "曇り"), ("kept", "です。")]
    assert word_differences("今日は晴れです。", "今日は曇りです。") == pieces


def test_an_alignment_matches_equal_words_in_order():
    rng = random.Random(0)
    for length in [*range(12)] * 20 + [2000] * 5:
        old, new = (rng.choices("abcdefgh", k=rng.randint(0, length)) for _ in range(2))
        matches = align(old, new)
        assert all(old[i] == new[j] for i, j in matches)
        assert all(list(places) == sorted(set(places)) for places in zip(*matches, strict=True))


@pytest.mark.parametrize("script", ["Japanese", "English"])
def test_long_texts_are_merged_rightly_and_quickly(script):
    rng, started = random.Random(1), time.process_time()
    for edits in (4, 500):
        base, theirs, mine, both = story(rng, script, 2500, edits)
        assert merge(base, theirs, mine) == both
    refrain = sentence(rng, script, 0) * 1000
    assert merge(refrain * 2, f"始\n{refrain * 2}\n終", f"{refrain}中\n{refrain}") == f"始\n{refrain}中\n{refrain}\n終"
    word_differences(base, story(rng, script, 2500, 0)[0])
    assert time.process_time() - started < 15

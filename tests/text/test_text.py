import pickle
import random

import pytest
import transformers

from benchmarks.support import scripted
from modules.hub.locating import locate
from modules.loaders.torch_common.vocabulary import SlowTokenizer, read_vocabulary
from modules.text.decoding import Decoder
from modules.text.matcher import Matcher
from tests.support.servers import MODEL


@pytest.mark.parametrize("seed", range(60))
def test_matcher_agrees_with_searching(seed):
    rng = random.Random(seed)
    patterns = [bytes(rng.choices(b"abc", k=rng.randint(1, 6))) for _ in range(rng.randint(1, 8))]
    matcher, text = Matcher(patterns), b""
    state = matcher.start
    for _ in range(40):
        piece, before = bytes(rng.choices(b"abc", k=rng.randint(0, 4))), len(text)
        text += piece
        state, begin = matcher.feed(state, piece)
        begins = [
            end - len(p) - before
            for p in patterns
            for end in range(before + 1, len(text) + 1)
            if text[:end].endswith(p)
        ]
        assert begin == min(begins, default=None)
        assert state.depth == max(n for p in patterns for n in range(len(p) + 1) if text.endswith(p[:n]))


def test_matcher_takes_a_very_long_pattern():
    matcher = Matcher([b"a" * 20_000 + b"b"])
    assert matcher.feed(matcher.start, b"a" * 30_000 + b"b")[1] == 10_000


@pytest.mark.parametrize("seed", range(20))
def test_decoding_token_by_token_equals_decoding_at_once(seed):
    data = bytes(random.Random(seed).choices(b"a\xc3\xa9\xf0\x9f\x8c\xb5\xe5\xb1\xff", k=60)) + b"."
    assert Decoder(scripted.vocabulary()).decode(data) == data.decode(errors="replace")


@pytest.mark.parametrize(
    ("model", "text"),
    [(MODEL, " Café 🌵山\n\n  tabs\tand  spaces ."), ("google-t5/t5-small", "Größe is a word, isn't it?")],
)
def test_real_tokenizers_round_trip(model, text):
    vocabulary = pickle.loads(pickle.dumps(read_vocabulary(locate(model), 50_000, [], has_encoder=True)))
    tokens = vocabulary.encode_prompt(text)
    assert tokens == transformers.AutoTokenizer.from_pretrained(locate(model))(text).input_ids
    assert Decoder(vocabulary).decode(tokens) == text


def test_a_tokenizer_with_no_fast_version(tmp_path):
    transformers.ByT5Tokenizer().save_pretrained(tmp_path)
    vocabulary = pickle.loads(pickle.dumps(read_vocabulary(tmp_path, 384, [])))
    assert isinstance(vocabulary.tokenizer, SlowTokenizer)
    assert Decoder(vocabulary).decode(vocabulary.encode_prompt(" é 🌵山")) == " é 🌵山"


def test_pieces_of_a_prompt_get_no_space_between_them():
    vocabulary = read_vocabulary(locate("google-t5/t5-small"), 32_128, [])
    assert Decoder(vocabulary).decode(vocabulary.encode_prompt(["a (", "b) c"])) == "a (b) c"

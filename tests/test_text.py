import pickle
import random

import pytest
import transformers

from modules.errors import BadRequest
from modules.loaders.files import locate
from modules.loaders.hf.vocabulary import SlowTokenizer, read_vocabulary
from modules.text.chat_template import Chat, ChatTemplate
from modules.text.decoding import Decoder
from modules.text.markup import MarkupReader, ToolCall
from modules.text.matcher import Matcher
from modules.text.vocabulary import Vocabulary
from tests.support import scripted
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


def template(source):
    return ChatTemplate(Vocabulary([], frozenset(), frozenset(), None, chat_template=source))


def test_templates():
    chat = Chat([{"role": "user", "content": "{{ 1 + 1 }}"}])
    assert template(None).render(chat) == "User: {{ 1 + 1 }}\n\nAssistant:"
    assert (
        template("{% generation %}{{ messages[0].content | tojson }}{% endgeneration %}").render(chat)
        == '"{{ 1 + 1 }}"'
    )
    begun = Chat([*chat.messages, {"role": "assistant", "content": "Two, "}], continues=True)
    assert (
        template("{% for m in messages %}<{{ m.content | trim }}>{% endfor %}").render(begun) == "<{{ 1 + 1 }}><Two, "
    )
    for source in ("{{ messages.__class__.__mro__ }}", "{{ raise_exception('no') }}", "{% if %}"):
        with pytest.raises(BadRequest, match="chat template failed"):
            template(source).render(chat)


CALL = '{"name": "add", "arguments": {"x": 1}}'


@pytest.mark.parametrize(
    ("text", "thinking", "content", "calls"),
    [
        ("\n<think>a < b</think>\n\nYes <think>", "a < b", "Yes <think>", 0),
        (" <thin air", "", " <thin air", 0),
        ("<think>cut off</thi", "cut off</thi", "", 0),
        (f"Sure.<tool_call>{CALL}</tool_call>\n<tool_call>{CALL}", "", "Sure.", 2),
        (f"[{CALL}]", "", "", 1),
        ('{"name": "other"}', "", '{"name": "other"}', 0),
        ("<tool_call>oops</tool_call> more", "", "<tool_call>oops</tool_call> more", 0),
    ],
)
def test_markup_is_read_alike_however_it_is_cut(text, thinking, content, calls):
    for size in (1, 2, 5, 1000):
        reader = MarkupReader(tool_names={"add"})
        parts = [reader.feed(text[at : at + size]) for at in range(0, len(text), size)] + [
            reader.feed("", is_last=True)
        ]
        assert "".join(part.thinking for part in parts) == thinking
        assert "".join(part.content for part in parts) == content
        assert [call for part in parts for call in part.calls] == [ToolCall("add", '{"x": 1}')] * calls

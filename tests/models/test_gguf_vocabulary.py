"""A GGUF file's vocabulary, against llama.cpp's reading of the same file."""

import functools
import io
import json
import pickle
import random
import re
import time

import pytest
import sentencepiece
import tokenizers

from benchmarks.support.models import vocabulary_metadata, write_raw_gguf
from benchmarks.workloads import prose
from modules.hub.locating import locate
from modules.loaders.llama_cpp.file import GgufFile
from modules.models.gguf.bpe import PRE_TOKENIZERS
from modules.models.gguf.header import Unsupported, read_metadata
from modules.models.gguf.token_roles import TokenType
from modules.models.gguf.vocabulary import gguf_vocabulary
from tests.support.servers import MODEL

pytestmark = pytest.mark.slow

SNIPPETS = [
    *["The", " keeper", "'s", "'LL", "don't", "camelCaseURL", "ÉCOLE", "naïve", "e\u0301", "ß", "Привет", "مرحبا"],
    *["灯台守は", "你好，世界。", "한국어", "ไทย", "हिन्दी", "😀", "👩‍👩‍👧", "🇩🇪", "\U0010fffd", "▁", "\x04", "\x00"],
    *[" ", "  ", " " * 9, "\t", "\n", "\n\n\n", "\r\n", "\xa0", "\u3000", "1", "1234567", "3.14", "²", "٣", "...", "/"],
    *["def f(x):", "{'a': [0]}", "</div>", "<|im_start|>", "<|end|>", "<s>", "</s>", "<|im_", "<tag>", "_", "=="],
    *["\x85", "\x1c", "\r", "\n" * 7, "12", "23456", "<0x41>", "<|call|>", "<|channel|>", "<turn|>", "<PRE>", "> </"],
]


def texts(count):
    rng = random.Random(0)
    return [prose()[:20_000], *SNIPPETS, *("".join(rng.choices(SNIPPETS, k=rng.randint(0, 14))) for _ in range(count))]


def prefixed(keys):
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


@functools.cache
def trained_bpe(is_byte_level):
    """Returns pieces and merges. Training does not cut words, so that a wrong cut shows in the ids."""
    tokenizer, samples = tokenizers.Tokenizer(tokenizers.models.BPE()), texts(1500)[1:] + prose().split("\n\n")[:50]
    samples = [re.sub("\x00|<.*?>", "", text) for text in samples]  # Each test adds the tags that it is about.
    if is_byte_level:
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        options = {"initial_alphabet": tokenizers.pre_tokenizers.ByteLevel.alphabet()}
    else:
        samples = [line.replace(" ", "▁") for text in samples for line in text.split("\n")]
        options = {"limit_alphabet": 100}  # The other characters are spelt in bytes.
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=2000, show_progress=False, **options)
    tokenizer.train_from_iterator(samples, trainer)
    model = json.loads(tokenizer.to_str())["model"]
    return list(model["vocab"]), [" ".join(pair) for pair in model["merges"]]


def bpe_metadata(types, merges, **keys):
    return prefixed({"tokens": list(types), "token_type": [*map(int, types.values())], "merges": merges, **keys})


def byte_level_metadata(pre, added=(), added_type=TokenType.CONTROL, **keys):
    pieces, merges = trained_bpe(True)
    # No merge leads to some of these words, so `ignore_merges` shows in the ids.
    words = ["camel", "Case", "camelCaseURL", "12", "23", "123", "234", "456", "567"]
    types = dict.fromkeys([*pieces, *words], TokenType.NORMAL) | dict.fromkeys(added, added_type)
    return bpe_metadata(types, merges, **{"model": "gpt2", "pre": pre} | keys)


def gemma4_metadata(line_merges=("\n \n", "\n\n \n"), byte_count=256, **keys):
    pieces, merges = trained_bpe(False)
    types = dict.fromkeys([*pieces, "\n", "\n\n", "\n\n\n", "</s>"], TokenType.NORMAL)
    types |= {f"<0x{byte:02X}>": TokenType.BYTE for byte in range(byte_count)}
    types |= {"<|tool_response>": TokenType.USER_DEFINED, "<turn|>": TokenType.CONTROL, "<bos>": TokenType.CONTROL}
    return bpe_metadata(types, [*line_merges, *merges], model="gemma4", bos_token_id=len(types) - 1, **keys)


def assert_reads_like_llama_cpp(folder, metadata):
    path = write_raw_gguf(folder / "vocabulary.gguf", "llama", metadata)
    ours = pickle.loads(pickle.dumps(gguf_vocabulary(read_metadata(path))))
    theirs = GgufFile(path, reads="vocabulary").vocabulary()
    assert vars(ours) | {"tokenizer": None} == vars(theirs) | {"tokenizer": None}
    for text in texts(400):
        assert ours.tokenizer.encode(text) == theirs.tokenizer.encode(text), text
    return ours


def end_names(vocabulary):
    return {vocabulary.token_bytes[token].decode() for token in vocabulary.end_tokens}


@pytest.mark.parametrize("pre", PRE_TOKENIZERS)
def test_bpe(tmp_path, llama_cpp, pre):
    assert_reads_like_llama_cpp(tmp_path, byte_level_metadata(pre, ["<|im_start|>"]))


def test_nothing_merges_across_a_byte_without_a_token(tmp_path, llama_cpp):
    metadata = vocabulary_metadata(locate(MODEL))
    assert "Ą" not in metadata["tokenizer.ggml.tokens"]  # This is how the byte 4 is spelt.
    assert_reads_like_llama_cpp(tmp_path, metadata)


@pytest.mark.parametrize("added_type", [TokenType.NORMAL, TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNUSED])
@pytest.mark.parametrize(
    ("names", "keys"),
    [
        ("<|return|> <|call|> <|end|> <|start|> <|channel|> <|constrain|> <|message|>", {}),
        ("<|flush|> <|calls|> <|end|>", {}),
        ("<|endoftext|> <|code_prefix|> <|code_suffix|> <|code_middle|>", {"eot_token_id": 300, "eom_token_id": 301}),
        ("<|fim_prefix|> <|fim_pad|> <reponame> <|file_sep|>", {}),
        ("<|fim_prefix|> <|fim_pad|> <reponame>", {"prefix_token_id": 300, "fim_pad_token_id": 301}),
        ("<|im_end|>", {"bos_token_id": 10**6, "eos_token_id": 10**6, "suppress_tokens": [5, 7, -1, 10**6]}),
    ],
)
def test_tokens_get_their_roles_by_name_and_by_id(tmp_path, llama_cpp, names, keys, added_type):
    assert_reads_like_llama_cpp(tmp_path, byte_level_metadata("lfm2", names.split(), added_type, **keys))


def test_a_harmony_reply_goes_on_after_its_thinking():
    names = ["<|return|>", "<|call|>", "<|end|>"]
    assert end_names(gguf_vocabulary(byte_level_metadata("gpt-4o", names))) & set(names) == {"<|return|>", "<|call|>"}


@pytest.mark.parametrize("adds_bos", [True, False])
def test_gemma4(tmp_path, llama_cpp, adds_bos):
    vocabulary = assert_reads_like_llama_cpp(tmp_path, gemma4_metadata(add_bos_token=adds_bos))
    ends = end_names(vocabulary)
    assert vocabulary.opening and {"<turn|>", "<|tool_response>"} <= ends and "</s>" not in ends


@pytest.mark.parametrize(
    "changes",
    [{"line_merges": ["\n \n"]}, {"byte_count": 255}, {"metaspace.prepend_scheme": "first"}, {"dna_auto_tags": True}],
)
def test_a_vocabulary_that_would_be_read_differently_is_left_to_llama_cpp(changes):
    with pytest.raises(Unsupported):
        gguf_vocabulary(gemma4_metadata(**changes))


@pytest.mark.parametrize("pre", ["gemma4", "gpt-4o", "tekken-num3", "glm4"])
def test_a_long_line_takes_linear_time(pre):
    tokenizer = gguf_vocabulary(gemma4_metadata() if pre == "gemma4" else byte_level_metadata(pre)).tokenizer
    start = time.process_time()
    tokenizer.encode("".join(unit * 300_000 for unit in ("1", "A", " ", "=", "e ")))
    assert time.process_time() - start < 15  # It takes about a second, and a quadratic case takes minutes.


@pytest.mark.parametrize(("name", "pads"), [("Llama", True), ("Gemma", False), ("Phi-3 Mini", True)])
def test_sentencepiece(tmp_path, llama_cpp, name, pads):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts(300)[1:] + prose().split("\n\n")[:200]),
        model_writer=(model := io.BytesIO()),
        model_type="bpe",
        vocab_size=2000,
        byte_fallback=True,
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        minloglevel=2,
    )
    trained = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    added = {"<|end|>": 3, "<|endoftext|>": 3, "<tag>": 4, "<pad>": 5}
    metadata = {
        "model": "llama",
        "tokens": [*map(trained.id_to_piece, range(2000)), *added],
        "scores": [*map(trained.get_score, range(2000)), *[0.0] * 4],
        "token_type": [2, 3, 3, *[6] * 256, *[1] * 1741, *added.values()],
        "add_space_prefix": pads,
        "metaspace.prepend_scheme": "first",
    }
    assert_reads_like_llama_cpp(tmp_path, prefixed(metadata) | {"general.name": name})

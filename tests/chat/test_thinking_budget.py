"""A spent budget closes the thinking as the template would."""

import json

import numpy as np
import pytest

from modules.chat.chat import Chat
from modules.chat.effort import switched
from tests.support.formats import END, TEMPLATES, Model, model, read, said

TURNS = "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}</s>{% endfor %}"
# It never renders a thought, and shows its white space only when thinking is off.
SWITCHED = TURNS + (
    "{% if add_generation_prompt %}<|turn|>assistant\n"
    "{% if not enable_thinking %}{{ '<think>\\n\\n</think>\\n' }}{% endif %}{% endif %}"
)
CLOSES = {
    "tags": "\n</ponder>\n\n",
    "channels": "<|end|><|start|>assistant",
    "HuggingFaceTB-SmolLM3-3B": "\n</think>\n",
    "Qwen-Qwen3-0.6B": "\n</think>\n\n",
    "Qwen3.5-4B": "\n</think>\n\n",
    "Qwen-QwQ-32B": "\n</think>",
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": "\n</think>\n",
    "GLM-4.6": "</think>\n",
    "GLM-4.7-Flash": "</think>",
    "Kimi-K2-Thinking": "</think>",
    "LFM2.5-Instruct": "</think>",
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B": "\n</think>",
    "deepseek-ai-DeepSeek-V3.1": "</think>",
    "deepseek-ai-DeepSeek-V3.2": "</think>",
    "google-gemma-4-31B-it": "\n<channel|>",
    "ibm-granite-granite-3.3-2B-Instruct": "</think>",
    "mistralai-Ministral-3-14B-Reasoning-2512": "[/THINK]",
    "openai-gpt-oss-120b": "<|end|><|start|>assistant",
}


def after_thought(thinker, thought, grammar=None, **settings):
    """What follows a thought that spends the budget, from a model that then only wants to write "x"."""
    reply = thinker.format.render(Chat([said("user", "Go.")], template_options=switched(True))).reply
    begun = ("" if reply.begins == "thinking" else reply.syntax.thinking.open.text.strip()) + thought
    chain = thinker.chain(reply, grammar, budget=len(thought.encode()), temperature=0, **settings)

    def wants_x(size):
        return 9.0 * (np.arange(size) == ord("x")) + 5.0 * (np.arange(size) == END)

    return thinker.write(chain, begun, then=wants_x, most=80).removeprefix(begun), reply


@pytest.mark.parametrize("name", [name for name in CLOSES if name in TEMPLATES])
def test_the_forced_close_has_the_templates_white_space(name):
    close = CLOSES[name]
    assert after_thought(model(name), "so the")[0].rstrip("x") == close
    assert after_thought(model(name), "so the\n")[0].rstrip("x") == close.removeprefix("\n")


@pytest.mark.parametrize(
    ("thought", "rest"),
    [
        ("so the", "\n</think>\n"),
        ("so the\n\n", "</think>\n"),
        ("if a <", "\n</think>\n"),
        ("done\n<", "/think>\n"),
        ("done</th", "ink>\n"),
    ],
)
def test_a_close_is_learnt_from_an_empty_block_and_goes_on_from_what_is_written(thought, rest):
    assert after_thought(Model(SWITCHED), thought)[0].rstrip("x") == rest


def test_a_thought_that_is_continued_keeps_the_line_break_after_its_opening():
    chat = Chat([said("user", "Go."), said("assistant", "<think>So")], continues=True, template_options=switched(True))
    assert Model(SWITCHED).format.render(chat).text.endswith("assistant\n<think>\nSo")


def test_the_forced_white_space_is_no_part_of_the_answer():
    rest, reply = after_thought(model("tags"), "so", ("json_schema", {"const": [1]}), stop=["\n"])
    assert rest.startswith("\n</ponder>\n\n") and json.loads(read(reply, [rest]).content) == [1]


@pytest.mark.parametrize("ban", [{"custom_token_bans": [10]}, {"logit_bias": {10: -100}}, {"banned_strings": ["\n"]}])
def test_a_banned_line_break_is_left_out_and_the_answer_comes(ban):
    assert after_thought(model("tags"), "so", **ban)[0].startswith("</ponder>xxx")

"""A tool loop through the openai client: how many of the calls that a model opens are valid."""

import argparse
import itertools
import json
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jsonschema
import openai

from benchmarks.harness import tiller
from modules.chat.format import ChatFormat
from modules.hub.locating import locate
from modules.loaders.torch_common.vocabulary import read_vocabulary

_SCHEMAS: dict[str, Any] = {
    "get_weather": {"city": {"type": "string"}, "unit": {"enum": ["celsius", "fahrenheit"]}},
    "find_postcode": {"postcode": {"type": "string", "pattern": "^[0-9]{5}$"}},
    "add_numbers": {"numbers": {"type": "array", "items": {"type": "number"}, "minItems": 2}},
    "set_alarm": {"hour": {"type": "integer", "minimum": 0, "maximum": 23}, "repeat": {"type": "boolean"}},
}
_QUESTIONS = (
    "What is the weather in Oslo?",
    "Which town has the postcode 01067?",
    "Add 12.5, 7 and 130.",
    "Wake me at seven every morning.",
    "Tell me the weather in Lima and in Quito, in Fahrenheit.",
)


def _calls(client: openai.OpenAI, question: str, seed: int) -> Iterator[bool]:
    """Whether each call was valid. One that comes back as text was not."""
    schemas = {name: {"type": "object", "properties": own, "required": list(own)} for name, own in _SCHEMAS.items()}
    tools: Any = [
        {"type": "function", "function": {"name": name, "parameters": each}} for name, each in schemas.items()
    ]
    messages: Any = [{"role": "user", "content": question}]
    for _ in range(3):
        reply = client.chat.completions.create(
            model="", messages=messages, tools=tools, seed=seed, temperature=0.7, max_tokens=200
        )
        message: Any = reply.choices[0].message
        made = [tuple(dict(call.function).values()) for call in message.tool_calls or ()]
        print(f"  {question} {message.content!r} {made}")
        if "tool_call" in (message.content or ""):
            yield False
        if not message.tool_calls:
            return
        messages.append(message)
        for call in message.tool_calls:
            validator = jsonschema.Draft202012Validator(schemas[call.function.name])
            yield validator.is_valid(json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": '{"done": true, "result": 17}'})


def _time_learning(model: str, folder: Path) -> None:
    vocabulary, medians = read_vocabulary(locate(model), 200_000, []), {}
    for path in folder.glob("*.jinja"):
        seconds = []
        for _ in range(5):
            started = time.perf_counter()
            ChatFormat(vocabulary, path.read_text(encoding="utf-8"))
            seconds.append(time.perf_counter() - started)
        medians[path.stem] = round(1000 * statistics.median(seconds))
    print(f"Learning a format, in ms: {dict(sorted(medians.items(), key=lambda entry: entry[1]))}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--calls", type=int, default=20)
    parser.add_argument("--templates", type=Path, help="instead, times the learning of each template in this folder")
    flags = parser.parse_args()
    if flags.templates:
        _time_learning(flags.model, flags.templates)
        return
    with tiller("--model", flags.model) as port:
        client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="unused")
        questions = zip(range(10 * flags.calls), itertools.cycle(_QUESTIONS), strict=False)
        outcomes = (valid for seed, question in questions for valid in _calls(client, question, seed))
        results = list(itertools.islice(outcomes, flags.calls))
    print(f"{sum(results)} of {len(results)} calls are valid")


if __name__ == "__main__":
    main()

"""Learns a model's reply format by rendering chats that contain unique probe strings through its template."""

import itertools
import re
from collections.abc import Collection, Sequence
from dataclasses import replace

from modules.chat import reshaping
from modules.chat.atoms import Atoms
from modules.chat.chat import Chat, Json
from modules.chat.reshaping import Shaper, Step
from modules.chat.syntax import Span
from modules.chat.template import Template, TemplateFailed

QUESTION, THOUGHT, ANSWER, NEXT_QUESTION = "qzquestion", "qzthought", "qzanswer", "qznext"
TOOLS, KEYS, IDS = ("qztoola", "qztoolb"), ("qzkeya", "qzkeyb", "qzkeyc"), ("qzcallida", "qzcallidb")
VALUES = ("qzvaluea", 73519, "qzvaluec")
ARGUMENTS = tuple(zip(KEYS, VALUES, strict=True))
THINKING_SWITCHES = ("enable_thinking", "thinking")

_THINKING_FIELDS = ("reasoning_content", "thinking", "reasoning", "tool_plan")
_CALL_ADAPTATIONS = (
    reshaping.arguments_as_text,
    reshaping.ids_that_name_the_tool,
    reshaping.null_beside_calls,
    reshaping.thinking_in_every_reply,
)


def probe_schema() -> Json:
    kinds = {
        key: {"type": "string" if isinstance(value, str) else "integer", "description": "."} for key, value in ARGUMENTS
    }
    return {"type": "object", "properties": kinds, "required": []}


def reply(content: str = "", *arguments: Json, **fields: str) -> Json:
    """Returns an assistant message with one tool call for each of `arguments`."""
    calls = [
        {"id": id_, "type": "function", "function": {"name": name, "arguments": each}}
        for id_, name, each in zip(IDS, TOOLS, arguments, strict=False)
    ]
    return {"role": "assistant", "content": content, **fields} | ({"tool_calls": calls} if calls else {})


class Prober:
    """Probes one template. The constructor raises `TemplateFailed` if it cannot even render a user message."""

    def __init__(self, template: Template, atoms: Atoms, end_names: Collection[str]) -> None:
        self.atoms, self._end_names, self._source = atoms, end_names, template.source
        self._shaper = Shaper(template)
        self._prompt = self._find_generation_prompt()
        self._find_adaptations()
        self._plain = self._after_question([reply(ANSWER)])
        past = self._after_question([reply(ANSWER), {"role": "user", "content": NEXT_QUESTION}])
        self._plain = self._plain if ANSWER in self._plain else past
        self.between_turns = past.partition(ANSWER)[2].partition(NEXT_QUESTION)[0]
        thoughtful = self._find_thinking_field()
        leads = [text.partition(ANSWER)[0].partition(THOUGHT)[0] for text in (self._plain, past, thoughtful) if text]
        self.header = atoms.shared_start(self._prompt, *leads)
        if not thoughtful and leads and atoms.before(self._prompt, leads[-1][len(self.header) :]) != self._prompt:
            # The prompt has extra text before its header, such as a final instruction.
            self.header = leads[-1].rstrip()
        tail = self._plain.partition(ANSWER)[2]
        tail = atoms.shared_start(tail, self.between_turns) or tail
        tags = atoms.tags(tail)
        self.turn_end = next((tag for tag in tags if tag in end_names), tags[-1] if tags else "")
        self.thinking, self.answer = self._find_spans(thoughtful, past, tail.partition(self.turn_end or tail or " ")[0])

    @property
    def adaptations(self) -> tuple[Step, ...]:
        return self._shaper.adaptations

    def written(self, message: Json) -> str:
        """Returns what the model would write for this message, or "" if the template cannot render it."""
        return self.atoms.after(self._after_question([message]), self.header)

    def up_to_turn_end(self, text: str) -> str:
        ends = [tag for tag in self.atoms.tags(text) if tag == self.turn_end or tag in self._end_names]
        return text.partition(ends[0])[0] if ends else text

    def _after_question(self, messages: Sequence[Json], **options: bool) -> str:
        try:
            return self._render(messages, **options)
        except TemplateFailed:
            return ""

    def _render(self, messages: Sequence[Json], thinks: bool = True) -> str:
        functions = [{"name": name, "description": ".", "parameters": probe_schema()} for name in TOOLS]
        has_calls = any("tool_calls" in message for message in messages)
        chat = Chat(
            [{"role": "user", "content": QUESTION}, *messages],
            tools=[{"type": "function", "function": each} for each in functions] if has_calls else (),
            template_options=dict.fromkeys(THINKING_SWITCHES, thinks),
        )
        is_prompt = chat.messages[-1]["role"] == "user"
        return self._shaper.render_as_is(chat, is_prompt).partition(QUESTION)[2]

    def _find_generation_prompt(self) -> str:
        problem = TemplateFailed("it leaves out the user's message")
        for adaptations in ((), (reshaping.content_as_parts,)):
            self._shaper = replace(self._shaper, adaptations=adaptations)
            try:
                self._shaper.render(Chat([{"role": "user", "content": QUESTION}]))
                return self._render([])
            except TemplateFailed as error:
                problem = problem if adaptations else error
        raise problem

    def _find_adaptations(self) -> None:
        """Finds the fewest adaptations with which the template renders a call, other than as a Python dict's repr."""
        plain = self._shaper
        for count in range(3 * ("tool_calls" in self._source)):
            for adaptations in itertools.combinations(_CALL_ADAPTATIONS, count):
                self._shaper = replace(plain, adaptations=(*adaptations, *plain.adaptations))
                text = self._after_question([reply("", dict(ARGUMENTS))])
                if TOOLS[0] in text and str(VALUES[2]) in text and f"'{KEYS[0]}': " not in text:
                    return
        self._shaper = plain

    def _find_thinking_field(self) -> str:
        """Finds the message field that holds thinking, and returns a rendered reply that uses it.

        Some templates render thinking only beside tool calls, and then that reply has no answer.
        """
        plain = self._shaper
        for field in (field for field in _THINKING_FIELDS if field in self._source):
            self._shaper = replace(plain, adaptations=(*plain.adaptations, reshaping.thinking_named(field)))
            for message in (reply(ANSWER), reply("", dict(ARGUMENTS))):
                if THOUGHT in (text := self._after_question([message | {"reasoning_content": THOUGHT}])):
                    return text
        self._shaper = plain
        return ""

    def _find_spans(self, thoughtful: str, past: str, answer_close: str) -> tuple[Span | None, Span | None]:
        atoms = self.atoms
        answer_open = atoms.after((past or self._plain).partition(ANSWER)[0], self.header)
        texts = self._rendered_thinking(thoughtful, answer_open) if thoughtful else None
        texts = texts or self._thinking_in_source(past)
        if texts:
            answer_open = atoms.after(atoms.after(answer_open, texts[0]), texts[1])
            if ANSWER in thoughtful.partition(THOUGHT)[2]:
                answer_open = atoms.after(thoughtful.partition(THOUGHT)[2].partition(ANSWER)[0], texts[1])
                texts = (texts[0], texts[1] if answer_open.strip() else texts[1].rstrip() + answer_open)
        if answer_open.strip() in self._prompt[len(self.header) :].rstrip()[:-1]:
            answer_open = ""  # The generation prompt already contains the opening, and more text after it.
        thinking = texts and Span(*map(atoms.delimiter, texts))
        has_answer_marks = (answer_open + answer_close).strip()
        answer = Span(atoms.delimiter(answer_open if answer_open.strip() else ""), atoms.delimiter(answer_close))
        return thinking, answer if has_answer_marks else None

    def _rendered_thinking(self, thoughtful: str, answer_open: str) -> tuple[str, str] | None:
        atoms = self.atoms
        opening, _, rest = atoms.after(thoughtful, self.header).partition(THOUGHT)
        calling = self.written(reply("", dict(ARGUMENTS), reasoning_content=THOUGHT)).partition(THOUGHT)[2]
        close = rest.partition(ANSWER)[0]
        if ANSWER not in rest:
            close = "".join(atoms.split(rest)[:1])
        elif atoms.before(close, answer_open) not in (close, ""):
            close = atoms.before(close, answer_open)
        elif calling:
            close = atoms.shared_start(close, calling) or close
        opening = opening if opening.strip() else atoms.after(self._prompt, self.header)
        if not opening.strip():  # Every reply begins with thinking, so its opening is the end of the header.
            header = atoms.split(self.header)
            count = 1 if header and re.search("think|thought|reason", header[-1], re.IGNORECASE) else 3
            opening, self.header = "".join(header[-count:]) + opening, "".join(header[:-count])
        return (opening, close) if opening.strip() and close.strip() else None

    def _thinking_in_source(self, past: str) -> tuple[str, str] | None:
        """Finds the thinking tags in the source of a template that never renders thinking.

        An empty thinking block may still show the white space around the tags.
        """
        closes = [tag for tag in self.atoms.tags(self._source) if re.match(r"./.*(think|thought|reason)", tag.lower())]
        if not closes:
            return None
        opening, close = closes[0].replace("/", "", 1), closes[0]
        empty_block = rf"{re.escape(opening)}(\s*){re.escape(close)}(\s*)"
        found = re.search(empty_block, self._after_question([], thinks=False)) or re.search(empty_block, past)
        inside, after = found.groups() if found else ("", "")
        return opening + inside[:1], inside[-1:] + close + after

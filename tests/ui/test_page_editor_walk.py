"""Two tabs edit one notebook at random. After each step, their texts and cursors equal those of a plain model."""

import random

from benchmarks.browsing import EDITOR
from modules.text.splices import Splice

POINT = f"""async (place) => {{
  const {{ left, top, bottom }} = {EDITOR}.coordsAtPos(place);
  return [left, (top + bottom) / 2];
}}"""


class Model:
    """A text, a cursor for each tab, and one history of changes, each with its reverse."""

    def __init__(self, text):
        self.text, self.cursors, self.done, self.undone = text, [len(text)] * 2, [], []

    def apply(self, who, splice):
        self.text, other = splice.applied_to(self.text), self.cursors[1 - who]
        if other > splice.start or (other == splice.start and not splice.removed):
            self.cursors[1 - who] = max(other, splice.end) - splice.removed + len(splice.text)
        self.cursors[who] = splice.start + len(splice.text)

    def edit(self, who, start, end, text=""):
        if start < end or text:
            splice = Splice(start, end - start, text)
            self.done.append((splice, Splice(start, len(text), self.text[start:end])))
            self.undone = []
            self.apply(who, splice)

    def undo(self, who):
        self.undone.append(self.done.pop())
        self.apply(who, self.undone[-1][1])

    def redo(self, who):
        self.done.append(self.undone.pop())
        self.apply(who, self.done[-1][0])


class Walk:
    def __init__(self, tabs, model, rng):
        self.tabs, self.model, self.rng = tabs, model, rng

    def move(self, who, modifier=""):
        """Presses a key that moves the cursor, and returns where it should be then."""
        at, length = self.model.cursors[who], len(self.model.text)
        places = {"ArrowLeft": at - 1, "ArrowRight": at + 1, "Control+Home": 0, "Control+End": length}
        [key] = self.rng.choices(list(places), [4, 4, *[not modifier] * 2])
        self.tabs[who].page.keyboard.press(modifier + key)
        self.model.cursors[who] = min(max(places[key], 0), length)
        return self.model.cursors[who]

    def select(self, who):
        """Selects with Shift and the arrows, or by dragging."""
        page, anchor, length = self.tabs[who].page, self.model.cursors[who], len(self.model.text)
        if self.rng.random() < 0.5:
            *_, head = (self.move(who, "Shift+") for _ in range(3))
        else:
            anchor = self.rng.randint(0, length)
            head = self.model.cursors[who] = min(max(anchor + self.rng.randint(-12, 12), 0), length)
            page.mouse.move(*page.evaluate(POINT, anchor))
            page.mouse.down()
            page.mouse.move(*page.evaluate(POINT, head), steps=2)
            page.mouse.up()
        assert self.tabs[who].selection() == (anchor, head)
        return sorted((anchor, head))

    def type(self, who):
        """Types what ends a sentence, so that it is one step of the history whenever it is saved."""
        text = self.rng.choice([" a.", "é.", " Ox.", ".", "\n"])
        self.tabs[who].page.keyboard.type(text)
        return text

    def edit(self, who, start, end):
        key = self.rng.choice(["Backspace", "Delete", None, None])
        if key is None:
            return self.model.edit(who, start, end, self.type(who))
        self.tabs[who].page.keyboard.press(key)
        if start == end:
            start, end = max(start - (key == "Backspace"), 0), min(end + (key == "Delete"), len(self.model.text))
        return self.model.edit(who, start, end)

    def step(self):
        who, model = self.rng.randrange(2), self.model
        possible = {"move": 2, "edit": 3, "select": 4, "offline": 1, "undo": 3 * bool(model.done)}
        [action] = self.rng.choices([*possible, "redo"], [*possible.values(), 6 * bool(model.undone)])
        if action == "move":
            self.move(who)
        elif action in ("undo", "redo"):
            self.tabs[who].page.keyboard.press("Control+z" if action == "undo" else "Control+Shift+z")
            getattr(model, action)(who)
        elif action == "offline":
            with self.tabs[who].cut_off():
                text = self.type(who)
                self.edit(1 - who, *[model.cursors[1 - who]] * 2)
                self.tabs[1 - who].wait_until_saved()
            model.edit(who, *[model.cursors[who]] * 2, text)
        else:
            self.edit(who, *(self.select(who) if action == "select" else [model.cursors[who]] * 2))
        return action

    def seen(self):
        return [(tab.notebook_text(), tab.selection()) for tab in self.tabs]


def test_a_random_walk_with_real_keys_agrees_with_a_plain_editor(new_tab):
    model = Model("The tide was out.\nIt came back, and the boats rose with it.\nNobody saw.")
    first = new_tab()
    first.new_notebook(model.text)
    second = new_tab()
    second.open("Notebook")
    second.expect_text(model.text)
    second.sheet.focus()
    walk, actions = Walk([first, second], model, random.Random(0)), []
    for _ in range(60):
        actions.append(walk.step())
        expected = [(model.text, (cursor, cursor)) for cursor in model.cursors]
        for tab in walk.tabs:
            tab.wait_until_saved()
        first.wait_for(lambda expected=expected: walk.seen() == expected)
        assert walk.seen() == expected, actions
    assert set(actions) == {"move", "edit", "select", "offline", "undo", "redo"}

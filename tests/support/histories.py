"""Random conversations that OpenAI or Anthropic accept, and what their prompts must hold.

As a program, it gives the rates in docs/templates.md for the templates in some folders:

    python -m tests.support.histories FOLDER...
"""

import random
import re
import sys
from collections import Counter
from dataclasses import dataclass, field
from itertools import count, pairwise
from pathlib import Path

from gateway.core.errors import GatewayError, SetupError
from gateway.core.messages import Message, Reasoning, Text, ToolCall, ToolResult
from gateway.raw.history import template_messages
from gateway.raw.model.template import ChatTemplate, TemplateInput
from gateway.raw.model.tooling import Tooling

WORD = re.compile(r"W\d+W")
CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "Its name"}}}
TOOLS = [
    {"name": name, "description": "Looks it up", "parameters": CITY | {"required": ["city"]}}
    for name in ("weather", "local_time")
]
IDS = [
    lambda number, place: f"call_{number:024}",
    lambda number, place: f"toolu_01{number:022}",
    lambda number, place: f"functions.weather:{number}",
    lambda number, place: f"{number:09}",
    lambda number, place: f"call_{place}",  # the same in every turn
    lambda number, place: "",
]


@dataclass
class Case:
    """One request of a conversation."""

    messages: list
    tools: list
    opening: list  # the words of the first system turns
    words: list  # the others, as they must follow each other
    calls: list  # each call's word, the word before its turn, and its result's


@dataclass
class Conversation:
    chance: random.Random
    unruly: float = 1  # at 0, the turns are as every template's author expects them
    messages: list = field(default_factory=list)
    words: list = field(default_factory=list)
    calls: list = field(default_factory=list)

    def requests(self, tools, rounds=None):
        """What a client sends, turn after turn."""
        self._numbers, self._ids = count(), self.chance.choice(IDS) if self.unruly else IDS[3]
        offered = TOOLS if tools and not self._odd(0.1) else []
        for _ in range(self.chance.choice([0, 1, 1, 2, 3] if self.unruly else [0, 1])):
            self._say("developer" if self._odd(0.4) else "system")
        opening, self.words = self.words, []
        if self._odd(0.1):
            self._say("assistant")
        if not (self.messages and self._odd(0.1)):
            self._user_speaks(tools)
        for _ in range(rounds or self.chance.randint(2, 5)):
            yield Case([*self.messages], offered, opening, [*self.words], [*self.calls])
            if tools and self.chance.random() < 0.6:
                self._call()
            else:
                for _ in range(1 + self._odd(0.1)):
                    self._say("assistant", *self._thought())
                self._user_speaks(tools)

    def _odd(self, share):
        return self.chance.random() < share * self.unruly

    def _word(self):
        return f"W{next(self._numbers)}W"

    def _text(self, blanks=True):
        if self._odd(0.06):
            return self.chance.choice(["", "", " \n" * blanks])
        self.words.append(word := self._word())
        return self.chance.choice(["{}", 'Größe "5" & <b>\n{}', "So: {}"]).format(word)

    def _thought(self):
        return [Reasoning("I wonder.")] * (self.chance.random() < 0.4)

    def _say(self, role, *thought):
        self.messages.append(
            Message(role, [*thought, Text(self._text(role in ("user", "assistant")))])
        )

    def _user_speaks(self, tools):
        if tools and self._odd(0.05) and self.messages:
            self.messages.append(Message("tool", [ToolResult("call_lost", self._text())]))
        for _ in range(1 + self._odd(0.25)):
            self._say("user")
        self._reminder()

    def _reminder(self):
        if self._odd(0.2):
            self._say(self.chance.choice(["system", "developer"]))

    def _call(self):
        before = self.words[-1] if self.words else None
        parts, results = [*self._thought(), Text(self._text() if self._odd(0.4) else "")], []
        for place in range(1 + self._odd(0.3) + self._odd(0.1)):
            word, id = self._word(), self._ids(next(self._numbers), place)
            whole = {"city": word, "days": [1, 2.5], "more": {"exact": True, "unit": None}}
            arguments = self.chance.choice([{"city": word}, whole])
            name = self.chance.choice(TOOLS)["name"]
            parts.append(ToolCall(id, name, f'{{"city": "{word}' if self._odd(0.08) else arguments))
            text = None if id and self._odd(0.08) else self._text()
            if text is not None:
                results.append(Message("tool", [ToolResult(id or None, text)]))
            self.calls.append((word, before, next(iter(WORD.findall(text or "")), None)))
        if parts[-1].id and self._odd(0.5):
            self.chance.shuffle(results)
        self.messages += [Message("assistant", parts), *results]
        if not results or self._odd(0.2):
            self._say("user")
        self._reminder()


def conversations(seed, number, unruly=1):
    """Every third has no tools."""
    chance = random.Random(seed)
    return [[*Conversation(chance, unruly).requests(place % 3)] for place in range(number)]


def fault(case, prompt):
    found = WORD.findall(prompt)
    wanted = [*case.opening, *case.words, *(word for word, _, _ in case.calls)]
    if set(wanted) - set(found):
        return "lost"
    if Counter(found) != Counter(wanted):
        return "repeated"
    pairs = [*pairwise(case.opening), *pairwise(case.words)]
    for word, before, result in case.calls:
        pairs += [pair for pair in ((before, word), (word, result)) if all(pair)]
    if any(found.index(first) > found.index(second) for first, second in pairs):
        return "out of order"
    return "no tools" if any(tool["name"] not in prompt for tool in case.tools) else None


def continues(before, after):
    """Whether one prompt begins with the other, as far as that one's last text."""
    words = [*WORD.finditer(before)]
    return after.startswith(before[: words[-1].end()] if words else "")


class Model:
    def __init__(self, source):
        self.template = ChatTemplate(source, {"bos_token": "<s>", "eos_token": "</s>"})
        self.tooling = Tooling(self.template, None)

    def fitted(self, case):
        return self.tooling.render(TemplateInput(template_messages(case.messages)), case.tools)

    def bare(self, case):
        """As transformers renders it. Empty if it is refused."""
        return self.template.attempt(TemplateInput(template_messages(case.messages)), case.tools)

    def keeps_prefixes(self):
        """Whether the template does so for orderly conversations. Some rewrite earlier turns."""
        return all(
            continues(*pair)
            for cases in conversations(0, 18, unruly=0)
            for pair in pairwise(map(self.fitted, cases))
        )


def real_templates(folders):
    """Each distinct template that can show a user's text, by its file's name."""
    models, seen = {}, set()
    for path in sorted(path for folder in folders for path in Path(folder).rglob("*.jinja")):
        source = path.read_text(encoding="utf-8")
        if source in seen or "training" in path.name:  # trl's own variants, which no model has
            continue
        seen.add(source)
        try:
            model = Model(source)
        except SetupError:
            continue
        if "W0W" in model.bare(Case([Message("user", [Text("W0W")])], [], [], [], [])):
            models[f"{path.parent.name}/{path.name}"] = model
    return models


def measure(model, talks):
    tally, steady = Counter(), model.keeps_prefixes()
    for cases in talks:
        prompts = []
        for case in cases:
            bare = model.bare(case)
            tally["requests"] += 1
            tally[f"bare: {(fault(case, bare) or 'whole') if bare else 'refused'}"] += 1
            try:
                prompts.append(model.fitted(case))
                tally[f"fitted: {fault(case, prompts[-1]) or 'whole'}"] += 1
            except GatewayError:
                tally["fitted: refused"] += 1
        for pair in pairwise(prompts) if steady else ():
            tally["prefix kept" if continues(*pair) else "prefix changed"] += 1
    return tally + Counter({"templates": 1, "templates that keep prefixes": steady})


if __name__ == "__main__":
    talks = conversations(1, 30)
    tallies = [measure(model, talks) for model in real_templates(sys.argv[1:]).values()]
    for name, number in sorted(sum(tallies, Counter()).items()):
        print(f"{name}: {number}")

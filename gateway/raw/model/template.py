"""Chat templates, rendered as transformers' `apply_chat_template` renders them."""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from operator import itemgetter

import jinja2
from msgspec import Struct, field

from gateway.core.errors import GatewayError, SetupError, invalid
from gateway.core.request import Json
from gateway.raw.model.sandbox import TooCostly, compile_template, run_template

# Appended to a message that is to be continued; the prompt is cut where it appears.
_OPEN_END = "\ufdd1open\ufdd1"
# Many templates have a local variable called `thinking`. Those that take it from the caller test
# whether it is defined.
_TAKES_THINKING = re.compile(r"(?<![\w.])thinking is (not |un)?defined")
# Mistral's find the user's last turn by comparing, and write the tools again before any equal one.
_COMPARES_TURNS = re.compile(r"==\s*\w+\[-1\]")
_ROLE = itemgetter("role")
_QUOTED_WORD = re.compile(r"""['"]([\w-]+)""")
_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_NO_THINKING = "no_think"  # Hunyuan's word for "none"


class TemplateInput(Struct, frozen=True):
    messages: list[Json]  # as templates expect them: text content, and no nulls
    variables: Json = field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False


class _Unlike(dict[str, object]):
    """A turn that equals only itself."""

    def __eq__(self, other: object) -> bool:
        return self is other


def with_open_end(messages: list[Json]) -> list[Json]:
    """Marks the end of the last message, for `cut_at_open_end`."""
    return [*messages[:-1], messages[-1] | {"content": f"{messages[-1]['content']}{_OPEN_END} "}]


def cut_at_open_end(prompt: str) -> str:
    prompt, found, rest = prompt.rpartition(_OPEN_END)
    if not found:
        message = "The model's chat template leaves the last message out."
        raise invalid("continue_final_message", message)
    # If the template trimmed the space after the mark, it would have trimmed the message too.
    return prompt if rest.startswith(" ") else prompt.rstrip()


class ChatTemplate:
    def __init__(self, source: str, named_tokens: Mapping[str, str]) -> None:
        self.source = source
        self.words = frozenset(_QUOTED_WORD.findall(source))  # that its strings begin with
        self._variables = {"documents": None, **named_tokens}
        self._knows_developer = "'developer'" in source or '"developer"' in source
        try:
            self._template = compile_template(source)
        except jinja2.TemplateSyntaxError as error:
            raise SetupError(
                f"the chat template does not parse at line {error.lineno}: {error.message}"
            ) from None
        self._compares_turns = bool(_COMPARES_TURNS.search(source))
        self._wants_parts = False
        question = TemplateInput([{"role": "user", "content": _OPEN_END}])
        if _OPEN_END not in self.attempt(question):  # some vision templates read only parts
            self._wants_parts = True  # for the next line's attempt, which decides whether it stays
            self._wants_parts = _OPEN_END in self.attempt(question)
        if self._knows_developer:  # some name the role and still leave its messages out
            probe = [{"role": "developer", "content": _OPEN_END}, {"role": "user", "content": "x"}]
            self._knows_developer = _OPEN_END in self.attempt(TemplateInput(probe))

    def render(self, chat: TemplateInput, tools: Sequence[Json] = ()) -> str:
        messages = chat.messages
        if not self._knows_developer and "developer" in map(_ROLE, messages):
            messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
        if chat.continue_final_message:
            return cut_at_open_end(self._render(with_open_end(messages), chat, tools))
        return self._render(messages, chat, tools)

    def _render(self, messages: list[Json], chat: TemplateInput, tools: Sequence[Json]) -> str:
        if self._wants_parts:
            messages = [
                m | {"content": [{"type": "text", "text": m["content"] or ""}]} for m in messages
            ]
        if self._compares_turns:
            messages = [_Unlike(m) if m["role"] == "user" else m for m in messages]
        variables = {
            **self._variables,
            **chat.variables,
            "messages": messages,
            "tools": [{"type": "function", "function": one} for one in tools] if tools else None,
            "add_generation_prompt": chat.add_generation_prompt,
        }
        try:
            return run_template(self._template, variables)
        except TooCostly:
            raise
        except Exception as error:  # a template can do anything with a message it did not expect
            reason = str(error)[:300] or type(error).__name__
            raise invalid(
                "messages", f"The model's chat template refused the messages: {reason}"
            ) from None

    def effort(self, level: str) -> Json:
        """The variables through which this template takes a `reasoning_effort`."""
        thinks = level not in ("none", _NO_THINKING)
        variables = {"reasoning_effort": level, "enable_thinking": thinks}
        if _TAKES_THINKING.search(self.source):
            variables["thinking"] = thinks
        if "thinking_effort is" in self.source:  # Kimi K3's name for it
            variables["thinking_effort"] = level
        taken = "thinking" in variables or any(name in self.source for name in variables)
        return variables if taken else {}

    def nearest_effort(self, level: str) -> str:
        """The level itself, unless the template refuses it and takes another."""
        if level not in _EFFORTS or level in self._efforts:
            return level
        if level == "none" and _NO_THINKING in self._efforts:
            return _NO_THINKING
        # Of two as near, the higher. Only "none" may switch thinking off.
        levels = [one for one in reversed(_EFFORTS[1:]) if one in self._efforts]
        wanted = _EFFORTS.index(level)
        return min(levels, key=lambda one: abs(_EFFORTS.index(one) - wanted), default=level)

    @cached_property
    def _efforts(self) -> list[str]:
        question = [{"role": "user", "content": "x"}]
        levels = (_NO_THINKING, *_EFFORTS)
        return [one for one in levels if self.attempt(TemplateInput(question, self.effort(one)))]

    def attempt(self, chat: TemplateInput, tools: Sequence[Json] = ()) -> str:
        """For probing: empty if the template refuses."""
        try:
            return self.render(chat, tools)
        except TooCostly:
            raise
        except GatewayError:
            return ""

    def sample(self) -> tuple[str, str]:
        """The text that closes an assistant turn, and sample prompts that show the turn markers."""
        system, user, answer = (
            {"role": role, "content": text}
            for role, text in (("system", "x"), ("user", "x"), ("assistant", _OPEN_END))
        )
        turn = self.attempt(TemplateInput([user, answer], add_generation_prompt=False))
        closing = turn.partition(_OPEN_END)[2]
        return closing, closing + self.attempt(TemplateInput([system, user])) + self.attempt(
            TemplateInput([user])
        )

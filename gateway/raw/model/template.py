"""Chat templates, rendered as transformers' `apply_chat_template` renders them."""

import re
from collections.abc import Mapping, Sequence

import jinja2
from msgspec import Struct, field

from gateway.core.errors import GatewayError, SetupError, invalid
from gateway.core.request import Json
from gateway.raw.model.sandbox import TooCostly, compile_template, run_template

# Appended to a message that is to be continued; the prompt is cut where it appears.
_OPEN_END = "\ufdd1open\ufdd1"
# Many templates have a local variable called `thinking`. Those that take it from the caller test
# whether it is defined.
_TAKES_THINKING = re.compile(r"(?<![\w.])thinking is (not )?defined")


class TemplateInput(Struct, frozen=True):
    messages: list[Json]  # as templates expect them: text content, and no nulls
    variables: Json = field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False


class ChatTemplate:
    def __init__(self, source: str, named_tokens: Mapping[str, str]) -> None:
        self.source = source
        self._variables = {"documents": None, **named_tokens}
        self._knows_developer = "'developer'" in source or '"developer"' in source
        try:
            self._template = compile_template(source)
        except jinja2.TemplateSyntaxError as error:
            raise SetupError(
                f"the chat template does not parse at line {error.lineno}: {error.message}"
            ) from None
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
        if not self._knows_developer:
            messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
        if not chat.continue_final_message:
            return self._render(messages, chat, tools)
        last = messages[-1] | {"content": f"{messages[-1]['content']}{_OPEN_END} "}
        prompt, found, rest = self._render([*messages[:-1], last], chat, tools).rpartition(
            _OPEN_END
        )
        if not found:
            raise invalid(
                "continue_final_message", "The model's chat template leaves the last message out."
            )
        # If the template trimmed the space after the mark, it would have trimmed the message too.
        return prompt if rest.startswith(" ") else prompt.rstrip()

    def _render(self, messages: list[Json], chat: TemplateInput, tools: Sequence[Json]) -> str:
        if self._wants_parts:
            messages = [
                m | {"content": [{"type": "text", "text": m["content"] or ""}]} for m in messages
            ]
        variables = {
            **self._variables,
            **chat.variables,
            "messages": messages,
            "tools": [{"type": "function", "function": tool} for tool in tools] or None,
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
        variables = {"reasoning_effort": level, "enable_thinking": level != "none"}
        if _TAKES_THINKING.search(self.source):
            return variables | {"thinking": level != "none"}
        return variables if any(name in self.source for name in variables) else {}

    def attempt(self, chat: TemplateInput, tools: Sequence[Json] = ()) -> str:
        """For probing: empty if the template refuses."""
        try:
            return self.render(chat, tools)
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

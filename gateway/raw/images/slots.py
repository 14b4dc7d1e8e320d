"""A slot is a word that stands for an image while a history is fitted and rendered as text."""

import re
import secrets
from collections.abc import Sequence
from itertools import groupby

from msgspec.structs import replace

from gateway.core.messages import Content, Image, Message, Text, ToolResult

_SECRET = secrets.token_hex(8)  # no caller can type a slot, since none leaves the process
SLOT = re.compile(rf"{_SECRET}x(\d+)x")

_MOVED = "(The image is in the next message.)"


def slot(number: int) -> str:
    return f"{_SECRET}x{number}x"


class Slotter:
    """Turns one history into text. Slots are numbered in the order of `images`."""

    def __init__(self, images_first: bool, in_results: bool) -> None:
        """These say whether the template puts a turn's images first, and shows a result's."""
        self.images: list[Image] = []
        self._images_first = images_first
        self._in_results = in_results

    def as_text(self, messages: Sequence[Message]) -> list[Message]:
        slotted: list[Message] = []
        for _, run in groupby(messages, lambda message: message.role == "tool"):
            moved: list[Text | Image] = []
            slotted += [self._message(message, moved) for message in run]
            if moved:  # after all the results, which many templates want together
                slotted.append(Message("user", [Text(self._text(moved))]))
        return slotted

    def _message(self, message: Message, moved: list[Text | Image]) -> Message:
        if not message.images:
            return message
        results = [self._result(one, moved) for one in message.parts if type(one) is ToolResult]
        content = [one for one in message.parts if isinstance(one, Text | Image)]
        return replace(message, parts=[*results, Text(self._text(content))] if content else results)

    def _result(self, result: ToolResult, moved: list[Text | Image]) -> ToolResult:
        if self._in_results or not result.content:
            return ToolResult(result.call_id, self._text(result.content) or result.text)
        call = f"the call {result.call_id}" if result.call_id else "a call"
        moved.append(Text("\n" * bool(moved) + f"From the result of {call}:"))
        moved += [one for one in result.content if isinstance(one, Image)]
        return ToolResult(result.call_id, f"{result.text}\n{_MOVED}".lstrip("\n"))

    def _text(self, content: Content) -> str:
        # If the template moved the images, the texts around one could join to spell a token.
        if self._images_first:
            content = sorted(content, key=lambda part: isinstance(part, Text))
        return "".join([one.text if isinstance(one, Text) else self._slot(one) for one in content])

    def _slot(self, image: Image) -> str:
        self.images.append(image)
        return slot(len(self.images) - 1)

"""A conversation, in the same terms whichever wire format it came in."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from msgspec import Struct

Role = Literal["system", "developer", "user", "assistant", "tool"]


class Text(Struct, gc=False):
    text: str


class Reasoning(Struct, gc=False):
    text: str


class ToolCall(Struct):
    id: str
    name: str
    arguments: dict[str, Any] | str  # as text if they are no JSON object, as when a limit cut them


class ToolResult(Struct):
    call_id: str | None
    text: str


MessagePart = Text | Reasoning | ToolCall | ToolResult


class Message(Struct, frozen=True):
    role: Role
    parts: Sequence[MessagePart]
    extras: Mapping[str, Any] | None = None  # other fields, such as `name`, for the template

    @property
    def text(self) -> str:
        return "".join([part.text for part in self.parts if isinstance(part, Text | ToolResult)])

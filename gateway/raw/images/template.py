"""A chat template that is given each slot as an image part, as transformers would give it."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property

from msgspec.structs import replace

from gateway.core.errors import GatewayError
from gateway.core.request import Json
from gateway.raw.fitting.shapes import history
from gateway.raw.images.slots import SLOT, slot
from gateway.raw.model.sandbox import TooCostly
from gateway.raw.model.template import ChatTemplate, TemplateInput

_BEFORE, _AFTER = "qzbeforeqz", "qzafterqz"
_AROUND_AN_IMAGE = f"{_BEFORE}{slot(0)}{_AFTER}"
_TOKEN = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")


class ImageTemplate(ChatTemplate):
    """Its prompts have the slots again, each in the place of what the template wrote for it."""

    def __init__(self, source: str, named_tokens: Mapping[str, str]) -> None:
        self.placeholder = ""  # what the template writes for an image, if it knows of images
        super().__init__(source, named_tokens)
        self.placeholder = self._find_placeholder()

    def render(self, chat: TemplateInput, tools: Sequence[Json] = ()) -> str:
        if self.placeholder and (slots := _slots(chat.messages)):
            parted = replace(chat, messages=[*map(_in_parts, chat.messages)])
            try:
                pieces = super().render(parted, tools).split(self.placeholder)
            except TooCostly:
                raise
            except GatewayError:
                pieces = []
            if len(pieces) == len(slots) + 1:
                return "".join(map(str.__add__, pieces, [*slots, ""]))
        # Llama 3.2's refuses image parts beside a system turn. As words, slots go anywhere.
        return super().render(chat, tools)

    @property
    def placeholder_tokens(self) -> list[str]:
        return _TOKEN.findall(self.placeholder)

    @cached_property
    def puts_images_first(self) -> bool:
        prompt = self._with_parts([{"role": "user", "content": _AROUND_AN_IMAGE}])
        return bool(self.placeholder) and prompt.find(self.placeholder) < prompt.find(_BEFORE)

    @cached_property
    def shows_images_in_results(self) -> bool:
        *opening, result = history("u c r")
        prompt = self._with_parts([*opening, result | {"content": _AROUND_AN_IMAGE}])
        wanted = (_BEFORE, self.placeholder, _AFTER)
        return bool(self.placeholder) and all(prompt.count(one) == 1 for one in wanted)

    def _find_placeholder(self) -> str:
        """The tokens that a second image adds to a prompt, without any words around them."""
        one, two = (
            self._with_parts([{"role": "user", "content": f"{_BEFORE}{slot(0) * count}{_AFTER}"}])
            for count in (1, 2)
        )
        more = Counter(_TOKEN.findall(two)) - Counter(_TOKEN.findall(one))
        if not (more and _BEFORE in one and _AFTER in one):
            return ""
        run = re.search(f"(?:{'|'.join(map(re.escape, more))}){{1,{more.total()}}}", one)
        return run[0] if run and two.count(run[0]) == 2 else ""

    def _with_parts(self, turns: list[Json]) -> str:
        with suppress(GatewayError):
            return super().render(TemplateInput([*map(_in_parts, turns)]))
        return ""


def _slots(turns: list[Json]) -> list[str]:
    return [found[0] for turn in turns for found in SLOT.finditer(turn["content"] or "")]


def _in_parts(turn: Json) -> Json:
    first, *later = SLOT.split(turn["content"] or "")[::2]
    if not later:
        return turn
    parts = _text_part(first)
    for text in later:
        parts += [{"type": "image"}, *_text_part(text)]
    return turn | {"content": parts}


def _text_part(text: str) -> list[Json]:
    return [{"type": "text", "text": text}] if text else []

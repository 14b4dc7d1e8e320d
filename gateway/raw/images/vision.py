"""What a model that takes images needs beside its profile. It is worked out at the first image."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from gateway.raw.images.template import ImageTemplate
from gateway.raw.model.guard import ZERO_WIDTH_SPACE, Guard
from gateway.raw.model.template import ChatTemplate
from gateway.raw.model.tooling import Tooling

# Engines look for these in a prompt with images, even where they are no special tokens.
_OF_MEDIA = re.compile("image|img|video|audio|vision|media|patch", re.IGNORECASE)
_MEDIA_TAGS = ("<image", "<video", "<audio")


@dataclass
class Vision:
    usual: ChatTemplate
    for_tools: ChatTemplate
    named_tokens: Mapping[str, str]
    family: str | None
    controls: Collection[str]  # what no message may spell
    parsed: Collection[str]  # those of them that an earlier answer may
    added_tokens: Collection[str]
    counts: dict[bytes, int] = field(default_factory=dict)  # of recent prompts, by their hash

    @cached_property
    def template(self) -> ImageTemplate:
        return ImageTemplate(self.usual.source, self.named_tokens)

    @cached_property
    def tooling(self) -> Tooling:
        for_tools = self.template
        if self.for_tools is not self.usual:
            for_tools = ImageTemplate(self.for_tools.source, self.named_tokens)
        return Tooling(for_tools, self.family, self.template)

    @cached_property
    def guard(self) -> Guard:
        """Engines read a prompt with images as text, so a spelling has to stay broken."""
        return Guard(self._spellings, ZERO_WIDTH_SPACE)

    @cached_property
    def assistant_guard(self) -> Guard:
        return Guard(self._spellings.difference(self.parsed), ZERO_WIDTH_SPACE)

    @cached_property
    def _spellings(self) -> set[str]:
        of_media = filter(_OF_MEDIA.search, self.added_tokens)
        return {*self.controls, *of_media, *_MEDIA_TAGS, *self.template.placeholder_tokens}

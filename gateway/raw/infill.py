"""Fill in the middle: how each family of code models is shown the text around a gap."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

from gateway.core.errors import unsupported
from gateway.core.request import RawPrompt
from gateway.raw.model.guard import Guard
from gateway.raw.output.markers import Markers

_MARKER = re.compile(r"<[^<>]+>|\[[A-Z]+\]")
# SentencePiece writes a space as this, and Code Llama's markers begin with one.
_WORD_MARK = "▁"


@dataclass(frozen=True)
class Layout:
    form: str  # a vocabulary must have all of its markers
    ends: tuple[str, ...] = ()  # beside those markers; any that the vocabulary has

    @property
    def markers(self) -> list[str]:
        return _MARKER.findall(self.form)


LAYOUTS = {
    "Qwen Coder, CodeGemma": Layout(
        "<|fim_prefix|>{prefix}<|fim_suffix|>{suffix}<|fim_middle|>",
        ("<|endoftext|>", "<|fim_pad|>", "<|file_sep|>", "<|repo_name|>", "<|file_separator|>"),
    ),
    "StarCoder, Stable Code, Granite": Layout(
        "<fim_prefix>{prefix}<fim_suffix>{suffix}<fim_middle>",
        ("<|endoftext|>", "<fim_pad>", "<file_sep>", "<repo_name>"),
    ),
    "DeepSeek": Layout("<｜fim▁begin｜>{prefix}<｜fim▁hole｜>{suffix}<｜fim▁end｜>"),
    "Code Llama": Layout("<PRE> {prefix} <SUF>{suffix} <MID>", ("<EOT>",)),
    "Codestral": Layout("[SUFFIX]{suffix}[PREFIX]{prefix}", ("[MIDDLE]",)),
}
_ALL_MARKERS = frozenset(one for it in LAYOUTS.values() for one in (*it.markers, *it.ends))


@dataclass(frozen=True)
class Infill:
    """One model's layout, with the markers and the guard that stand in for its usual ones."""

    layout: Layout
    ends: frozenset[str]
    usual: Markers
    controls: Collection[str]
    breaker: str

    @cached_property
    def markers(self) -> Markers:
        return Markers(self.usual.ends | self.ends, self.usual.stripped, self.usual.specials)

    @cached_property
    def guard(self) -> Guard:
        return Guard([*self.controls, *self.ends], self.breaker)

    def prompts(self, prefixes: Sequence[RawPrompt], suffix: str) -> tuple[str, ...]:
        form, protect = self.layout.form, self.guard.protect
        suffix = protect(suffix)
        return tuple(form.format(prefix=protect(prefix), suffix=suffix) for prefix in prefixes)


def find_infill(
    tokens: Collection[str], usual: Markers, controls: Collection[str], breaker: str
) -> Infill | None:
    """`tokens` are those that were added to the vocabulary, whether flagged as special or not."""
    known = {token.removeprefix(_WORD_MARK) for token in tokens}
    for layout in LAYOUTS.values():
        if known.issuperset(layout.markers):
            ends = frozenset(known.intersection((*layout.markers, *layout.ends)))
            return Infill(layout, ends, usual, controls, breaker)
    return None


def inside_markers(tokens: Collection[str], special: Collection[str]) -> re.Pattern[str] | None:
    """Finds where to cut a text, so that no part spells a marker that a tokenizer always reads.

    Qwen's and DeepSeek's are not flagged as special, and Code Llama's come about by merges too.
    """
    always_read = {one.removeprefix(_WORD_MARK) for one in tokens if one not in special} | {
        one[1:] for one in special if one.startswith(_WORD_MARK)
    }
    places = [f"(?<=\\{one[0]})(?={re.escape(one[1:])})" for one in always_read & _ALL_MARKERS]
    return re.compile("|".join(places)) if places else None


def checked(infill: Infill | None, has_vocabulary: bool) -> Infill:
    if infill is None:
        advice = "" if has_vocabulary else " If it has them, set --tokenizer REPO_OR_DIR."
        raise unsupported(
            "suffix",
            "This model's vocabulary has no fill-in-the-middle markers that the gateway knows. "
            f"Leave out suffix, or use a code model, such as Qwen Coder.{advice}",
        )
    return infill

"""What the end of a prompt says about the text that will follow it."""

import re
from typing import NamedTuple

from gateway.raw.parsing.syntax import CHANNEL, END, MESSAGE, START, Family

# A message that is being continued is looked for only this far back.
_REACH = 256 * 1024

# Many templates share a family, so turn markers are known by their shape.
_TURN = re.compile(r"<[|｜][^<>\s]{1,60}[|｜]>|<(?:start|end)_of_turn>|\[/?INST\]")
_ASSISTANT = re.compile(
    r'(?:(?:assistant|model)(?:[|｜]>|"?<\|\w+\|>)?|\[/INST\]|\]ai|CHATBOT_TOKEN\|>)\s*\Z', re.I
)


class Opening(NamedTuple):
    closer: str = ""  # the marker that will close the thought, if one is open
    continued: bool = False  # the prompt holds the first words of the thought or message


_NOTHING_OPEN = Opening()


def opening(family: Family, prompt: str) -> Opening:
    if family.headers:
        start = prompt.rfind(START, -_REACH)
        header, begun, message = prompt[start:].partition(MESSAGE)
        if start < 0 or not begun or END in message:
            return _NOTHING_OPEN
        return Opening(END if CHANNEL + "analysis" in header else "", continued=True)
    for opener, closer in family.thoughts:
        start = prompt.rfind(opener, -_REACH)
        if start < 0:
            continue
        thought = prompt[start + len(opener) :]
        if not thought.strip():
            return Opening(closer)
        begins_turn = _ASSISTANT.search(prompt[max(0, start - 64) : start])
        if begins_turn and closer not in thought and not _TURN.search(thought):
            return Opening(closer, continued=True)
    return _NOTHING_OPEN

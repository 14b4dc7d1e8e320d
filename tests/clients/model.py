"""A scripted model that works through a task. It knows only what its prompt holds."""

import json
import re
from dataclasses import dataclass

from tests.clients.sandbox import PROJECT, installed
from tests.support.agents import pieces
from tests.support.model import SPECIAL_TOKENS, TinyModel

TASK = "Each note has a code on its first line. Collect the codes in codes.txt."
DONE = "The codes are collected."
_CODE = re.compile(r"code(\d+)=[0-9a-f]{8}")
_WRITTEN = "Collected:"


class CoarseModel(TinyModel):
    """Four characters make a token, as clients assume when they decide how much to cut."""

    def __init__(self, template):
        super().__init__(template)
        (self.folder / "tokenizer.json").unlink()  # so the gateway asks the backend

    def encode(self, text, add_special=True, parse_special=True):
        if text in SPECIAL_TOKENS:
            return super().encode(text, add_special, parse_special)
        return [len(SPECIAL_TOKENS) + ord("x")] * -(-len(text) // 4)


def _hermes(name, arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def _tags(name, arguments):
    values = "".join(f"<parameter={key}>\n{one}\n</parameter>\n" for key, one in arguments.items())
    return f"<tool_call>\n<function={name}>\n{values}</function>\n</tool_call>"


def _qwen(write_call):
    def write(prompt, thought, text=None, call=None):
        opening = "" if prompt.rstrip().endswith("<think>") else "<think>\n"
        thinking = (
            "" if prompt.rstrip().endswith("</think>") else f"{opening}{thought}\n</think>\n\n"
        )
        return thinking + (text or write_call(*call))

    return write


def _harmony(prompt, thought, text=None, call=None):
    thinking = f"<|channel|>analysis<|message|>{thought}<|end|><|start|>assistant<|channel|>"
    if text:
        return f"{thinking}final<|message|>{text}<|return|>"
    header = f"commentary to=functions.{call[0]} <|constrain|>json"
    return f"{thinking}{header}<|message|>{json.dumps(call[1])}<|call|>"


# Each template's file, and how its model writes.
TEMPLATES = {"qwen3": _qwen(_hermes), "qwen3_5_think": _qwen(_tags), "gptoss": _harmony}


def real_model(name):
    return CoarseModel(installed(f"templates/trl/chat_templates/{name}.jinja").read_text())


@dataclass
class Worker:
    """Reads one note in each turn, then writes their codes to a file, then says that it is done."""

    write: object
    client: object
    notes: int
    summaries: int = 0
    turns: int = 0

    def __call__(self, call):
        return pieces(self.write(call.prompt, "Let me see.", **self._next(call.prompt)), 9)

    def _next(self, prompt):
        self.turns += 1
        if self.turns > 4 * self.notes + 8:
            return {"text": "This is going round in circles."}
        codes = {int(found[1]): found[0] for found in _CODE.finditer(prompt)}
        known = " ".join(codes[number] for number in sorted(codes))
        if re.search(self.client.asks_for_summary, prompt):
            self.summaries += 1
            written = _WRITTEN * (_WRITTEN in prompt)
            return {"text": f"<summary>The task: {TASK} So far: {written} {known}</summary>"}
        if self.client.read("")[0] not in prompt or "title generator" in prompt:
            return {"text": "Codes"}
        if unread := [number for number in range(self.notes) if number not in codes]:
            return {"call": self.client.read(f"{PROJECT}/note{unread[0]}.txt")}
        if _WRITTEN not in prompt:
            return {"call": self.client.write(f"{PROJECT}/codes.txt", f"{_WRITTEN} {known}")}
        return {"text": DONE}

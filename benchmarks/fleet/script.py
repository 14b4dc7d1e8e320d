"""A scripted model whose answer is a function of its prompt, and what a caller must get from it."""

import random
import re
from dataclasses import dataclass
from functools import cache
from typing import Literal

import orjson

from benchmarks import tgi
from benchmarks.answers import Answer
from benchmarks.client import CHAT, COMPLETIONS
from benchmarks.load import Question
from gateway.core.request import Json

# What the replica does instead of answering plainly. The prompt names it.
Quirk = Literal["none", "hold", "cut", "error", "hang", "nan", "empty", "prose"]

ORDER = re.compile(r"\[\d+ (\d+) (\w+)\]")
# Every prompt ends in this, so whatever follows it is an answer to be continued.
OPENING = "<|im_start|>assistant\n"
END_OF_TURN = "<|im_end|>"
GRAMMAR = r"[a-z ]+\."

_SYSTEM = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"
_PLAIN = ["the", "river", "runs", "past", "old", "stone", "houses", "over", "and", "out"]
# Characters that take several tokens, a special token, and stops with their false starts.
_WORDS = [*_PLAIN, "größer", "鬱蒼", "🦜", "€5", "<filename>", "over and", "over and out", "🦜!"]
_SPECIAL = ("<filename>", END_OF_TURN)
# They span tokens, and begin or end inside one. The last list is more than TGI takes.
STOPS = (["ver and ou"], ["🦜!", "over and out"], ["w1", "w2", "w3", "w4", "蒼 the", "and out"])


@cache
def _tokens_of(word: str) -> list[Json]:
    """As TGI sends them: a token that ends inside a character has no text yet."""
    tokens, pending = [], b""
    for id in tgi.vocabulary().encode(word):
        pending += tgi.vocabulary().bytes_of(id) or b""
        try:
            text, pending = pending.decode(), b""
        except UnicodeDecodeError:
            text = ""
        tokens.append(tgi.token(id, text, text in _SPECIAL))
    return tokens


def full_answer(prompt: str, constrained: bool) -> list[Json]:
    """Its tokens, up to the end of the turn."""
    chance = random.Random(prompt)
    words = chance.choices(_PLAIN if constrained else _WORDS, k=chance.randrange(8, 40))
    pieces = ["well", *(f" {word}" for word in words), ".", END_OF_TURN]
    return [token for piece in pieces for token in _tokens_of(piece)]


@dataclass(frozen=True)
class Case:
    """One request. Its number makes its prompt, and so its answer, unique."""

    number: int
    gap_ms: int = 0
    quirk: Quirk = "none"
    model: str = "main"
    chat: bool = True
    stream: bool = False
    n: int = 1
    max_tokens: int = 500
    stops: tuple[str, ...] = ()
    constrained: bool = False

    def question(self, padding: str = "") -> Question:
        text = f"[{self.number} {self.gap_ms} {self.quirk}] Tell me of the river.{padding}"
        body: Json = {"model": self.model, "n": self.n, "max_tokens": self.max_tokens}
        if self.chat:
            body["messages"] = [{"role": "user", "content": text}]
            turns = (("system", _SYSTEM), ("user", text))
            prompt = "".join(f"<|im_start|>{role}\n{said}{END_OF_TURN}\n" for role, said in turns)
            prompt += OPENING
        else:
            prompt = body["prompt"] = text + OPENING
        if self.stream:
            body |= {"stream": True, "stream_options": {"include_usage": True}}
        if self.stops:
            body["stop"] = self.stops
        if self.constrained:
            body["response_format"] = {"type": "regex", "value": GRAMMAR}
        path = CHAT if self.chat else COMPLETIONS
        return Question(path, orjson.dumps(body), self._expected(prompt))

    def _expected(self, prompt: str) -> Answer:
        written, text, count, finish = b"", "", 0, "length"
        for token in full_answer(prompt, self.constrained)[: self.max_tokens]:
            count += 1
            if not token["special"]:
                written += tgi.vocabulary().bytes_of(token["id"]) or b""
            # A token may hold a space and half a character. The space belongs to the answer.
            text = written.decode(errors="ignore")
            ends = [(text.find(stop) + len(stop), stop) for stop in self.stops if stop in text]
            if ends:
                text = text[: text.find(min(ends)[1])]
            if ends or token["text"] == END_OF_TURN:
                finish = "stop"
                break
        choices = range(self.n)
        usage = tgi.vocabulary().count(prompt), count * self.n
        return Answer(dict.fromkeys(choices, text), dict.fromkeys(choices, finish), usage)


def ordinary_case(number: int, gap_ms: int) -> Case:
    """Any kind of request that must be answered. The same number gives the same request."""
    chance = random.Random(number)
    constrained = chance.random() < 0.1
    return Case(
        number,
        gap_ms,
        chat=chance.random() < 0.7,
        stream=chance.random() < 0.6,
        n=2 if chance.random() < 0.1 else 1,
        max_tokens=500 if constrained or chance.random() < 0.7 else chance.randrange(1, 40),
        stops=() if constrained or chance.random() < 0.6 else tuple(chance.choice(STOPS)),
        constrained=constrained,
    )

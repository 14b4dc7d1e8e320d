"""A TGI server for the scripted model. Given part of an answer too, it writes the rest."""

import asyncio
from functools import partial
from typing import Any

import orjson

from benchmarks import tgi
from benchmarks.fleet import script
from gateway.core.request import Json


def _rest(inputs: str, constrained: bool) -> list[Json]:
    opening, mark, written = inputs.partition(script.OPENING)
    tokens = script.full_answer(opening + mark, constrained)
    if constrained:
        return tokens  # a grammar always starts from its beginning
    for place, token in enumerate(tokens):
        if not written:
            return tokens[place:]
        if not written.startswith(token["text"]):
            break
        written = written.removeprefix(token["text"])
    return [tgi.token(100, "<not a continuation of the answer>"), tokens[-1]]


def _ended(tokens: list[Json], limit: int, stops: list[str]) -> tuple[list[Json], str]:
    """TGI sees a stop only at the end of a token, and only in the text of this call."""
    text = ""
    for count, token in enumerate(tokens, 1):
        text += token["text"]
        if count == limit:
            return tokens[:count], "length"
        if text.endswith(tuple(stops)):
            return tokens[:count], "stop_sequence"
    return tokens, "eos_token"


class Replica(tgi.Backend):
    def generate(self, path: bytes, request: Any) -> None:
        inputs, parameters = request["inputs"], request["parameters"]
        gap_ms, quirk = script.ORDER.findall(inputs)[0]
        gap, stops = int(gap_ms) / 1000, parameters.get("stop", [])
        if len(stops) > 4:
            self.reply(orjson.dumps({"error": "too many stops", "error_type": "validation"}), 422)
        elif quirk == "error":
            self.reply(orjson.dumps({"error": "out of memory", "error_type": "generation"}), 424)
        elif quirk != "hang":
            tokens = _rest(inputs, "grammar" in parameters and quirk != "prose")
            if quirk == "nan":
                tokens[3] = tokens[3] | {"logprob": None}
            elif quirk == "empty":
                tokens = tokens[-1:]
            elif quirk == "prose":
                tokens.insert(0, tgi.token(100, "Sure!"))
            tokens, reason = _ended(tokens, parameters["max_new_tokens"], stops)
            self._answer(path, tokens, reason, tgi.vocabulary().count(inputs), gap, quirk)

    def _answer(
        self, path: bytes, tokens: list[Json], reason: str, counted: int, gap: float, quirk: str
    ) -> None:
        if path == b"/generate_stream":
            self.stream(tgi.stream_events(tokens, reason, counted), gap, quirk in ("hold", "cut"))
        elif quirk != "cut":
            reply = partial(self.reply, tgi.whole_reply(tokens, reason), prompt_tokens=counted)
            asyncio.get_running_loop().call_later(gap * len(tokens), reply)
        if quirk == "cut":
            asyncio.get_running_loop().call_later(0.005, self.socket.abort)


if __name__ == "__main__":
    Replica.main()

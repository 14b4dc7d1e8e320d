"""A backend that costs next to nothing: TGI to the gateway, OpenAI chat to the others.

Its replies are encoded once. Their first token is the number that the prompt gave, so an answer
that reaches the wrong caller is caught.
"""

import re
from functools import cache
from typing import Any

import orjson

from benchmarks import tgi
from gateway.core.request import Json

# Each of these is one token of the model's.
WORDS = [" the", " river", " runs", " past", " old", " stone", " houses", " and"] * 8
LONGEST = len(WORDS)
PROMPT_TOKENS = 256  # counting them would make this the slowest process of a run

_ORDER = re.compile(r"\[(\d+) (\d+) (hold|flow)\]")
_NUMBER = b"<number>"


def order(number: int, gap_ms: int, hold: bool) -> str:
    """The start of a prompt, which tells the backend how to answer."""
    return f"[{number} {gap_ms} {'hold' if hold else 'flow'}]"


def answer_text(number: int, count: int) -> str:
    return f"#{number}{''.join(WORDS[1:count])}"


@cache
def _tgi(count: int) -> tuple[bytes, list[bytes]]:
    tokens = [tgi.token(tgi.vocabulary().encode(word)[0], word) for word in WORDS[:count]]
    tokens[0]["text"] = f"#{_NUMBER.decode()}"
    return tgi.whole_reply(tokens, "length"), tgi.stream_events(tokens, "length", PROMPT_TOKENS)


@cache
def _openai(count: int) -> tuple[bytes, list[bytes]]:
    texts = [f"#{_NUMBER.decode()}", *WORDS[1:count]]
    envelope = {"id": "chatcmpl-0123456789abcdef", "created": 1700000000, "model": tgi.MODEL}
    usage = {
        "prompt_tokens": PROMPT_TOKENS,
        "completion_tokens": count,
        "total_tokens": PROMPT_TOKENS + count,
    }

    def choices(reason: str | None = None, **content: Json) -> Json:
        return {"choices": [{"index": 0, **content, "logprobs": None, "finish_reason": reason}]}

    def chunk(fields: Json) -> bytes:
        return tgi.event(envelope | {"object": "chat.completion.chunk"} | fields)

    events = [chunk(choices(delta={"content": text})) for text in texts]
    events[0] = chunk(choices(delta={"role": "assistant", "content": ""})) + events[0]
    events[-1] += chunk(choices("length", delta={})) + chunk({"choices": [], "usage": usage})
    events[-1] += b"data: [DONE]\n\n"
    whole = choices("length", message={"role": "assistant", "content": "".join(texts)})
    return orjson.dumps(envelope | whole | {"object": "chat.completion", "usage": usage}), events


class FastBackend(tgi.Backend):
    def generate(self, path: bytes, request: Any) -> None:
        if path in (b"/generate", b"/generate_stream"):
            prompt, stream = request["inputs"], path == b"/generate_stream"
            whole, events = _tgi(request["parameters"]["max_new_tokens"])
        elif path == b"/v1/chat/completions":
            prompt, stream = request["messages"][0]["content"], request.get("stream")
            whole, events = _openai(request.get("max_tokens") or request["max_completion_tokens"])
        else:
            return self.reply(b"{}", 404)
        found = _ORDER.search(prompt)
        assert found, "the prompt lost its order"
        number = found[1].encode()
        if not stream:
            return self.reply(whole.replace(_NUMBER, number), prompt_tokens=PROMPT_TOKENS)
        first, *middle, last = events
        numbered = [first.replace(_NUMBER, number), *middle, last.replace(_NUMBER, number)]
        return self.stream(numbered, int(found[2]) / 1000, hold=found[3] == "hold")


if __name__ == "__main__":
    FastBackend.main()

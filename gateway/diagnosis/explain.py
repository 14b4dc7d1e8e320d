"""`gateway explain`: one request, and all that the pipeline did for it."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import aclosing
from pathlib import Path

from gateway.api.http.body import parse_json
from gateway.api.openai.common import finish_reason
from gateway.config.settings import Settings
from gateway.core.errors import BackendFault, GatewayError, SetupError
from gateway.core.request import Json
from gateway.diagnosis.session import CHAT, COMPLETIONS, GENERATE, MESSAGES, Outcome, Session
from gateway.diagnosis.terminal import heading, printable

# The field that holds each route's input. The first that a request has decides its route.
_INPUTS = {CHAT: "messages", "/v1/responses": "input", COMPLETIONS: "prompt", GENERATE: "inputs"}
_ANTHROPIC_FIELDS = frozenset({"system", "stop_sequences", "output_config"})


def read_request(typed: str, route: str | None, settings: Settings) -> tuple[str, Json]:
    """The route and the body."""
    data = os.fsencode(typed)
    if typed == "-":
        data = sys.stdin.buffer.read()
    elif typed.startswith("@"):
        try:
            data = Path(typed[1:]).expanduser().read_bytes()
        except OSError as error:
            raise SetupError(f"cannot read {typed[1:]}: {error.strerror}") from None
    elif not typed.lstrip().startswith("{"):
        field = "messages" if route == MESSAGES else _INPUTS.get(route or CHAT, "inputs")
        words = [{"role": "user", "content": typed}] if field == "messages" else typed
        data = json.dumps({field: words}).encode()
    try:
        body = parse_json(data, settings)
    except GatewayError as error:
        raise SetupError(printable(error.message)) from None
    return route or _implied_route(body), body


def _implied_route(body: Json) -> str:
    tools = body["tools"] if isinstance(body.get("tools"), list) else []
    has_schemas = any(isinstance(tool, dict) and "input_schema" in tool for tool in tools)
    if "messages" in body and (has_schemas or not _ANTHROPIC_FIELDS.isdisjoint(body)):
        return MESSAGES
    return next((one for one, field in _INPUTS.items() if field in body), CHAT)


async def run(settings: Settings, route: str, body: Json, caller: str | None) -> Outcome:
    async with aclosing(Session(settings)) as session:
        keys = session.service.keyring.by_name
        if caller is not None and caller not in keys:
            raise SetupError(f"--caller: give the name of a key ({', '.join(keys) or 'none set'})")
        return await session.ask(route, body, keys.get(caller or next(iter(keys), "")))


def as_json(outcome: Outcome) -> str:
    head = {"route": outcome.route, "status": outcome.status}
    return json.dumps(head | outcome.explanation | {"reply": outcome.reply}, indent=2)


def as_text(outcome: Outcome) -> str:
    return "\n\n".join(
        "\n".join([heading(title), *(f"  {printable(line)}" for line in lines)])
        for title, lines in _sections(outcome)
    )


def _sections(outcome: Outcome) -> Iterator[tuple[str, list[str]]]:
    told = outcome.explanation
    for prompt in told["prompts"]:
        yield f"Prompt for {told['model']}", _lines(str(prompt))
    if told["prompts"]:
        yield "Cache key", [told["cache_key"] or "None: this answer would not be cached."]
    for number, call in enumerate(told["calls"], 1):
        yield _call(number, call, several=len(told["attempts"]) > 1)
    for attempt in told["attempts"]:
        which = f" of attempt {attempt['number']}, for choice {attempt['choice']}"
        rows = [f"{'id':>7} {'logprob':>9}  text", *map(_token, attempt["tokens"])]
        yield f"Raw tokens{which * (len(told['attempts']) > 1)}", rows if rows[1:] else ["None."]
    if told["prompts"]:
        yield "What the gateway did", told["notes"] or ["It changed nothing."]
    for choice in outcome.choices:
        assert choice.finish
        if choice.reasoning:
            yield "Reasoning", _lines(choice.reasoning)
        calls = [f"Call: {call.name}({call.arguments})" for call in choice.calls]
        which = f" {choice.index}" * (len(outcome.choices) > 1)
        title = f"Answer{which} (finish_reason {finish_reason(choice.finish)})"
        yield title, _lines(choice.echo + choice.text) + calls
    if error := outcome.error:
        detail = [error.detail] if isinstance(error, BackendFault) and error.detail else []
        yield f"Error {error.status} {error.code}", [error.message, *detail]


def _lines(text: str) -> list[str]:
    """Line ends stay visible, since a missing one can be the whole fault."""
    *ended, last = text.split("\n")
    return [f"{line}\n" for line in ended] + [last] * bool(last)


def _call(number: int, call: Json, several: bool) -> tuple[str, list[str]]:
    purpose = f", for attempt {call['attempt']}" * several
    purpose = purpose if call["attempt"] else ", to count the prompt"
    ending = f"ended with {call['end']}" if call["end"] else "closed by the gateway"
    ending = f"failed: {call['error']}" if call["error"] else ending
    payload = json.dumps(call["payload"], ensure_ascii=False)
    lines = [f"POST {call['path']}", payload, f"Tokens: {call['tokens']}; {ending}"]
    return f"Backend call {number}{purpose}", lines


def _token(token: Json) -> str:
    logprob = "NaN" if token["logprob"] is None else f"{token['logprob']:.3f}"
    id = "-" if token["id"] is None else token["id"]
    whole = len(token["parts"]) == 1
    fates = [f if whole else f"{text!r} {f}" for text, f in token["parts"] if f != "kept"]
    return f"{id:>7} {logprob:>9}  {token['text']!r:<16} {', '.join(fates)}".rstrip()

"""The five failures of a bare backend. Each is tried on both sides, and judged by the answers."""

import json
from dataclasses import dataclass, field, replace
from typing import Any

import orjson

from gateway import grammar
from gateway.api.fields import ResponseFormat
from gateway.api.openai.common import finish_reason
from gateway.api.tgi.info import describe
from gateway.core.errors import BackendFault
from gateway.core.messages import Message, Text
from gateway.core.request import Chat, Format, Json
from gateway.diagnosis.bare import ENGINES, Ask, found_at
from gateway.diagnosis.session import CHAT, COMPLETIONS, GENERATE, Session
from gateway.pipeline.job import ServedModel
from gateway.raw.model.profile import Profile
from gateway.raw.prompt import render
from gateway.upstream.dialects.base import logprob, status_error
from gateway.upstream.dialects.framing import parse_json

_LIMIT = 32
_QUESTION = "What is 4*2 ?"
_REGEX = {"type": "regex", "value": ".+?\n\nCode:+?"}
_SCHEMA = {
    "type": "object",
    "properties": {"even": {"type": "boolean"}},
    "required": ["even"],
    "additionalProperties": False,
}


@dataclass(frozen=True, slots=True)
class Reply:
    status: int
    text: str  # or the error's message
    finish: str | None = None  # or the error's code
    nan: bool = False

    @property
    def cut(self) -> bool:
        return self.finish in ("length", "limit")


@dataclass(frozen=True, slots=True)
class Trial:
    asked: str
    bare: Reply
    gateway: Reply


@dataclass(frozen=True, slots=True)
class Finding:
    trials: list[Trial]
    faults: list[str] = field(default_factory=list)
    doubt: str | None = None  # why finding no fault proves nothing


class Probes:
    def __init__(self, session: Session, model: ServedModel, profile: Profile) -> None:
        self._session, self._model, self._profile = session, model, profile
        self._endpoint = profile.backends.pool.serving()[0].endpoint

    async def template(self) -> Finding:
        ask = Ask(_QUESTION, _LIMIT, templated=False)
        trial = Trial(repr(_QUESTION), await self._bare(ask), await self._chat(_QUESTION))
        bare, ours = trial.bare, trial.gateway
        if self._profile.template is None:
            return Finding([trial], doubt="the gateway has no template either")
        if bare.status != 200 or ours.status != 200:
            return Finding([trial], doubt="there are no two answers to compare")
        if not bare.text.strip():
            return Finding([trial], ["it gives no answer"])
        if bare.text.strip() == ours.text.strip():
            return Finding([trial])
        if bare.cut and not ours.cut:
            return Finding([trial], ["it rambles on to the token limit"])
        return Finding([trial], ["it answers otherwise than under the model's own template"])

    async def format(self) -> Finding:
        question = "Say ok. Then write an empty line, and then: Code:"
        trial, problem = await self._formatted(question, _REGEX, f"regex {_REGEX['value']!r}")
        return _finding([trial], {"it answers 200 with text that does not match": problem})

    async def endings(self) -> Finding:
        count, fields = "1, 2, 3, 4,", {"temperature": 0, "stop": ["7"]}
        stopped = Trial(
            f"{count!r} with stop '7'",
            await self._bare(Ask(count, _LIMIT, knobs=fields)),
            await self._gateway(COMPLETIONS, {"prompt": count, "max_tokens": _LIMIT} | fields),
        )
        ended = await self._trial("Say hi.", "'Say hi.' in the model's template")
        answers = [trial.bare for trial in (stopped, ended) if trial.bare.status == 200]
        markers = sorted(self._profile.markers.stripped)
        leaked = [one for one in markers if any(one in answer.text for answer in answers)]
        reasons = sorted({str(answer.finish) for answer in answers} - {"stop", "length"})
        faults = {
            "the stop stays in the text": stopped.bare.status == 200 and "7" in stopped.bare.text,
            f"the text holds {', '.join(leaked)}": leaked,
            f"OpenAI's clients do not know the finish reason {' or '.join(reasons)}": reasons,
        }
        finding = _finding([stopped, ended], faults)
        reached = "6" in stopped.bare.text
        return finding if reached else replace(finding, doubt="the count never came to the stop")

    async def harness(self) -> Finding:
        status, info = await self._send("/info", None)
        described = describe(self._model, self._session.service.settings)
        dtype = Trial("GET /info", _dtype(status, info), _dtype(200, described))
        parameters = {"max_new_tokens": 4, "do_sample": None}
        nulls = Trial(
            "a boolean that is null",
            await self._bare(Ask("1, 2,", 4, null=True)),
            await self._gateway(GENERATE, {"inputs": "1, 2,", "parameters": parameters}),
        )
        wanted = {"type": "json", "value": _SCHEMA}
        schema, problem = await self._formatted("Is 8 even? Answer in JSON.", wanted, "a schema")
        faults = {
            "a harness written for TGI finds no model_dtype": not found_at("model_dtype", info),
            "a null boolean is refused": nulls.bare.status in (400, 422),
            "the JSON grammar is not enforced": problem,
        }
        return _finding([dtype, nulls, schema], faults)

    async def temperature(self) -> Finding:
        knobs = {"temperature": 0.0001}
        ask = Ask(self._rendered(_QUESTION), 8, knobs=knobs, scored=True)
        ours = await self._chat(_QUESTION, knobs | {"max_tokens": 8})
        trial = Trial(f"{_QUESTION!r} at temperature 0.0001", await self._bare(ask), ours)
        empty = trial.bare.status == 200 and not trial.bare.text
        return _finding([trial], {"the text is empty": empty, "logprobs are NaN": trial.bare.nan})

    async def scores_prompts(self) -> bool:
        parameters = {"max_new_tokens": 1, "decoder_input_details": True}
        reply = await self._gateway(GENERATE, {"inputs": "1, 2,", "parameters": parameters})
        return reply.status == 200

    async def _formatted(self, question: str, wanted: Json, name: str) -> tuple[Trial, str | None]:
        """The trial, and what is wrong with the bare answer if it is a 200."""
        dialect = self._profile.dialect
        format = ResponseFormat(**wanted).format(self._session.service.settings)
        assert isinstance(format, Format)
        # A pattern reaches an engine only in the form that the gateway knows to be safe there.
        able = dialect.can.json_schema if format.regex is None else dialect.can.regex
        constraint = dialect.constraint(format) if able else {"response_format": wanted}
        bare = await self._bare(Ask(self._rendered(question), _LIMIT, constraint=constraint))
        # A thought would use up the few tokens that a probe may have.
        ours = await self._chat(question, {"response_format": wanted, "reasoning_effort": "none"})
        problem = grammar.compile_check(format).problem(bare.text, bare.cut)
        return Trial(
            f"{question!r} with {name}", bare, ours
        ), problem if bare.status == 200 else None

    async def _trial(self, question: str, asked: str) -> Trial:
        bare = await self._bare(Ask(self._rendered(question), _LIMIT))
        return Trial(asked, bare, await self._chat(question))

    def _rendered(self, question: str) -> str:
        """So that the first failure does not hide the others."""
        chat = Chat([Message("user", [Text(question)])])
        return render(self._profile, chat, None) if self._profile.template else question

    async def _chat(self, question: str, fields: Json | None = None) -> Reply:
        body = {"temperature": 0, "max_tokens": _LIMIT} | (fields or {})
        if self._profile.template is None:
            return await self._gateway(COMPLETIONS, {"prompt": question} | body)
        return await self._gateway(
            CHAT, {"messages": [{"role": "user", "content": question}]} | body
        )

    async def _gateway(self, route: str, body: Json) -> Reply:
        outcome = await self._session.ask(route, body)
        if outcome.error:
            return Reply(outcome.status, outcome.error.message, outcome.error.code)
        (choice,) = outcome.choices
        assert choice.finish
        thought = f"(reasoning) {choice.reasoning}" if choice.reasoning else ""
        return Reply(200, choice.text or thought, finish_reason(choice.finish))

    async def _bare(self, ask: Ask) -> Reply:
        dialect = self._profile.dialect
        engine = ENGINES[dialect.name]
        status, reply = await self._send(engine.path, engine.body(ask, dialect.facts))
        if status in (401, 403):
            raise status_error(status, "")
        texts = found_at(engine.text, reply)
        if status != 200 or not texts:
            nan = status != 200 and dialect.error(status, reply).code == "nan_output"
            return Reply(status, reply if isinstance(reply, str) else json.dumps(reply), nan=nan)
        scores = [one for one in found_at(engine.logprobs, reply) if not isinstance(one, str)]
        finish = next(map(str, found_at(engine.finish, reply)), "no finish reason")
        return Reply(200, str(texts[0]), finish, None in map(logprob, scores))

    async def _send(self, path: str, body: Json | None) -> tuple[int, Any]:
        data = None if body is None else orjson.dumps(body)
        status, reply = await self._endpoint.ask(path, data, self._model.options.total_timeout)
        try:
            return status, parse_json(reply)
        except BackendFault:
            return status, reply.decode(errors="replace")


def _finding(trials: list[Trial], faults: Json) -> Finding:
    refused = trials[-1].bare.status != 200
    seen = [fault for fault, present in faults.items() if present]
    return Finding(trials, seen, "the backend did not answer the request" if refused else None)


def _dtype(status: int, info: Any) -> Reply:
    found = found_at("model_dtype", info)
    return Reply(status, f"model_dtype: {found[0]}" if found else "no model_dtype")

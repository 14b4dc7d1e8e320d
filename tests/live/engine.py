"""A gateway in front of a real engine, as the OpenAI SDK sees it."""

import asyncio
import os
from dataclasses import dataclass, field
from functools import cached_property

import pytest

from gateway.config.settings import ModelOptions
from gateway.upstream.replica import Replica
from tests.live import probe_model

TOKEN = {name: value for name, value in os.environ.items() if name == "GATEWAY_BACKEND_TOKEN"}


@dataclass
class Reply:
    """One choice, streamed or not."""

    ignored: str
    text: str = ""
    finish: str | None = None
    usage: object = None
    logprobs: list = field(default_factory=list)  # token, logprob and alternatives
    calls: dict = field(default_factory=dict)  # arguments, by the function's name

    @property
    def outcome(self):
        return self.text, self.finish


class Live:
    def __init__(self, gateway, url, flags, deck):
        self.gateway = gateway
        self.url = url
        self.flags = flags
        self.deck = deck  # the recorder or the player, if there is one
        self.client = gateway.openai.with_options(timeout=3600)
        self.info = gateway.http.get("/info").json()
        self.is_probe = probe_model.NAME in self.client.models.list().data[0].id
        self.dialect = asyncio.run(self._detect())

    async def _detect(self):
        given = dict(zip(self.flags[::2], self.flags[1::2], strict=False))
        token = TOKEN.get("GATEWAY_BACKEND_TOKEN")
        model = given.get("--backend-model")
        options = ModelOptions(backend_model=model, backend_token=token, health_timeout=600)
        replica = Replica(self.url, options)
        await replica.check()
        return replica.dialect

    @cached_property
    def kind(self):
        return f"{self.dialect.name}-probe" if self.is_probe else self.dialect.name

    def needs(self, capability):
        can = self.dialect.can
        if not (capability in can.hints or getattr(can, capability, False)):
            pytest.skip(f"{self.dialect.name} has no {capability}")

    def chat(self, question, stream=False, **fields):
        messages = [{"role": "user", "content": question}] if type(question) is str else question
        create = self.client.chat.completions.with_raw_response.create
        fields = {"messages": messages, "max_tokens": 48} | fields
        if self.dialect.name == "ollama" and fields.keys() & {"response_format", "tool_choice"}:
            # It takes only a schema, and its own grammar allows 22 blanks in each gap.
            fields["max_tokens"] *= 8
        return _ask(create, _add_chat, stream, fields)

    def complete(self, prompt, stream=False, **fields):
        create = self.client.completions.with_raw_response.create
        return _ask(create, _add_completion, stream, {"prompt": prompt} | fields)


def _ask(create, add, stream, fields):
    usage = {"stream_options": {"include_usage": True}} if stream else {}
    raw = create(model="any", stream=stream, **{"temperature": 0} | usage | fields)
    reply = Reply(raw.headers.get("x-gateway-ignored", ""))
    for part in raw.parse() if stream else [raw.parse()]:
        reply.usage = part.usage or reply.usage
        for choice in part.choices:
            reply.finish = choice.finish_reason or reply.finish
            add(reply, choice)
    return reply


def _add_chat(reply, choice):
    message = getattr(choice, "delta", None) or choice.message
    reply.text += message.content or ""
    for call in message.tool_calls or ():
        name = call.function.name or next(reversed(reply.calls))
        reply.calls[name] = reply.calls.get(name, "") + (call.function.arguments or "")
    for entry in (choice.logprobs and choice.logprobs.content) or ():
        top = {one.token: one.logprob for one in entry.top_logprobs}
        reply.logprobs.append((entry.token, entry.logprob, top))


def _add_completion(reply, choice):
    reply.text += choice.text
    if lists := choice.logprobs:
        reply.logprobs += zip(lists.tokens, lists.token_logprobs, lists.top_logprobs, strict=True)

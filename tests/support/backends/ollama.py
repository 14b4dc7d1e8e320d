"""Ollama's /api/generate. It leaves out stops, which the gateway must always clear."""

import json
import math
import re
from dataclasses import replace
from functools import partial
from types import MappingProxyType

from tests.support.backends.base import Backend, Refusal, utf8_decoder
from tests.support.backends.script import Fault
from tests.support.model import BOS, END_OF_TURN, SPECIAL_TOKENS, VOCABULARY

_DEFAULTS = {
    "temperature": 0.8,
    "top_k": 40,
    "top_p": 0.9,
    "min_p": 0.05,
    "typical_p": 1,
    "repeat_penalty": 1.1,
    "frequency_penalty": 0,
    "presence_penalty": 0,
}
_DURATIONS = ("total_duration", "load_duration", "prompt_eval_duration", "eval_duration")
CRASH = (
    "model runner has unexpectedly stopped, this may be due to resource limitations or an "
    "internal error, check ollama server logs for details"
)


def _error(status, message):
    return Refusal(status, {"error": message})


def _overflow(size, context):
    message = (
        f"request ({size} tokens) exceeds the available context size ({context} tokens), try "
        "increasing it"
    )
    error = {"code": 400, "message": message, "type": "exceed_context_size_error"}
    error |= {"n_prompt_tokens": size, "n_ctx": context}
    return _error(400, json.dumps({"error": error}, separators=(",", ":")))


class Ollama(Backend):
    dialect = "ollama"
    generation_paths = ("/api/generate",)
    open_paths = ()
    honours = frozenset({"top_k", "min_p"})
    takes_stops = False
    takes_regex = False
    marks_specials = False
    scores_end_token = False
    writes_infinity = False
    faults = MappingProxyType(
        {
            Fault.ERROR: _error(500, CRASH),
            Fault.OVERLOADED: _error(
                503, "server busy, please try again.  maximum pending requests exceeded"
            ),
            Fault.INVALID: _error(500, "invalid JSON schema in format"),
        }
    )

    def __init__(
        self, version="0.24.0", *, names=("tiny:latest",), shown=None, controls=(), **options
    ):
        """`context` is what the model was trained with. `shown` overrides fields of /api/show.

        `controls` are further control tokens of its vocabulary.
        """
        super().__init__(**options)
        self.version = version
        self.on_llama_server = tuple(map(int, version.split("."))) >= (0, 30, 0)
        self.names = names
        self.controls = controls
        self.shown = shown or {}
        self.digest = "f1c246be" * 8

    def reset(self):
        super().reset()
        self.drafts = False  # speculative decoding, from 0.30

    def routes(self):
        return {
            "GET /api/version": lambda body: {"version": self.version},
            "GET /api/tags": lambda body: {"models": [self._tag(name) for name in self.names]},
            "GET /v1/models": self._models,
            "POST /api/show": self._show,
        }

    async def refuse(self, refusal, exchange, call=None):
        if exchange.streaming:
            await exchange.send_chunk(json.dumps(refusal.body) + "\n", last=True)
        elif refusal.body == "" and refusal.status == 404:
            await super().refuse(Refusal(404, "404 page not found"), exchange)
        else:
            await super().refuse(refusal, exchange)

    def understand(self, call):
        body, options = call.body, call.body.get("options", {})
        if not isinstance(body["prompt"], str):
            raise _error(400, "json: cannot unmarshal array into Go struct field")
        if not 0 <= body.get("top_logprobs", 0) <= 20:
            raise _error(400, "top_logprobs must be between 0 and 20")
        self._check_model(body)
        assert body.get("raw") is True, "its own template would wrap the prompt"
        assert options.get("stop") == [], "the stops stored with the model would apply"
        assert body.get("shift") is False, "a long answer would lose its context"
        assert body.get("think") is False, "thoughts would be taken out of the text"
        assert body["prompt"], "an empty prompt only loads the model"
        for name in (*_DEFAULTS, "seed", "num_ctx", "num_predict"):
            if not isinstance(options.get(name, 0), int | float):
                raise _error(500, f'option "{name}" must be of type float32')
        call.stream = body.get("stream", True)
        call.prompt = body["prompt"]
        call.prompt_ids = self.model.encode(call.prompt)
        context = min(options.get("num_ctx", 4096), self.context)
        if self.on_llama_server and len(call.prompt_ids) >= context:
            raise _overflow(len(call.prompt_ids), context)
        if len(call.prompt_ids) > context:
            if body.get("truncate") is False:
                raise _error(400, "the input length exceeds the context length")
            call.prompt_ids = call.prompt_ids[:4] + call.prompt_ids[4 - context :]
        room = context - len(call.prompt_ids) + 1
        call.max_tokens = min(limit, room) if (limit := options.get("num_predict", 0)) > 0 else room
        call.sampling = {name: options.get(name, value) for name, value in _DEFAULTS.items()}
        call.sampling["repetition_penalty"] = call.sampling.pop("repeat_penalty")
        call.greedy = call.sampling["temperature"] <= 0 or call.sampling["top_k"] == 1
        seed = int(float(options.get("seed", -1))) % 2**32
        call.seed = None if seed == 2**32 - 1 else seed
        call.grammar = body.get("format")
        if re.search(r'"pattern": "[^"]*\\\\[dws]', json.dumps(call.grammar)):
            raise _error(500, CRASH)

    async def generate(self, call, tokens, exchange):
        records, last = [], {"response": "", "done": True, "eval_count": 0}
        previous, repeats = "", 0
        head = {"model": call.body["model"], "created_at": "2026-01-01T00:00:00Z"}
        last |= head | dict.fromkeys(_DURATIONS, 1)
        async for record in self._pieces(call, tokens, exchange, last):
            piece = record["response"].strip()
            previous, repeats = piece, repeats + 1 if piece == previous else 0
            if repeats > 30:
                last = head | {"done": False}
                break
            if record["response"]:
                records.append(record)
                if call.stream:
                    await _send_line(exchange, head | record)
        if not call.stream:
            whole = last | {"response": "".join(record["response"] for record in records)}
            if entries := [entry for record in records for entry in record.get("logprobs", ())]:
                whole["logprobs"] = entries
            await exchange.send_json(200, whole)
        elif last["done"]:
            await _send_line(exchange, last, last=True)
        else:
            await exchange.send_chunk("", last=True)

    async def _pieces(self, call, tokens, exchange, last):
        """A record for each run of tokens that ends on a whole character. Fills in `last`."""
        decoder, text, run = utf8_decoder(), "", []
        last |= {"done_reason": "length", "prompt_eval_count": len(call.prompt_ids)}
        async for token in tokens:
            last["eval_count"] += 1
            if token.ends:
                last["done_reason"] = "stop"
                return
            dropped = token.special and self.on_llama_server
            text += decoder.decode(b"" if dropped else token.utf8)
            if call.body.get("logprobs") and not self.on_llama_server:
                run.append(_scored(token, call, partial(_entry, exchange=exchange)))
            full = last["eval_count"] == call.max_tokens
            if not decoder.getstate()[0] or (full and text and not self.on_llama_server):
                drafted = self.drafts and last["eval_count"] > 1
                if call.body.get("logprobs") and self.on_llama_server and not drafted:
                    whole = replace(token, piece=text, top=token.top or _ranked(token))
                    run = [_scored(whole, call, _passed_on)]
                yield {"response": text, "done": False} | ({"logprobs": run} if run else {})
                text, run = "", []
            if full:
                return

    def _check_model(self, body):
        if not {body["model"], body["model"] + ":latest"} & set(self.names):
            raise _error(404, f"model '{body['model']}' not found")

    def _tag(self, name):
        return {"name": name, "model": name, "digest": self.digest, "details": {"format": "gguf"}}

    def _models(self, body):
        cards = [{"id": name, "object": "model", "owned_by": "library"} for name in self.names]
        return {"object": "list", "data": cards or None}

    def _show(self, body):
        self._check_model(body)
        tokens = [piece.decode("latin-1") for piece in VOCABULARY] + [*self.controls]
        kinds = [3 if token in (*SPECIAL_TOKENS, *self.controls) else 1 for token in tokens]
        tokenizer = {
            "add_bos_token": self.model.adds_bos,
            "bos_token_id": tokens.index(BOS),
            "eos_token_id": tokens.index(END_OF_TURN),
            "tokens": tokens if body.get("verbose") else None,
            "token_type": kinds if body.get("verbose") else None,
        }
        info = {"general.architecture": "llama", "llama.context_length": self.context}
        info |= {f"tokenizer.ggml.{name}": value for name, value in tokenizer.items()}
        shown = {"template": "{{ .Prompt }}", "parameters": f'stop    "{END_OF_TURN}"'}
        shown |= {"details": {"quantization_level": "F16"}, "capabilities": ["completion"]}
        return shown | {"model_info": info} | self.shown


def _scored(token, call, describe):
    top = [describe(one) for one in token.alternatives(call.body.get("top_logprobs", 0))]
    return describe(token) | ({"top_logprobs": top} if top else {})


def _ranked(token):
    return tuple(token.alternatives(20))


def _passed_on(token):
    """llama.cpp writes NaN as null, which Go reads as 0."""
    logprob = 0 if math.isnan(token.logprob) else max(token.logprob, -3.4028234663852886e38)
    text = "" if token.special else token.utf8.decode(errors="replace")
    spelled = {"bytes": list(text.encode())} if text else {}
    return {"token": text, "logprob": logprob} | spelled


def _entry(token, exchange):
    if not math.isfinite(token.logprob):
        value = "NaN" if math.isnan(token.logprob) else "-Inf"
        if exchange.streaming:  # the runner's complaint lands in its own stream
            raise _error(
                500,
                "error unmarshalling llm prediction response: invalid character 'i' in literal "
                "false (expecting 'l')",
            )
        raise _error(500, f"failed to encode response: json: unsupported value: {value}")
    text = re.sub("[\udc80-\udcff]", "\ufffd", token.utf8.decode(errors="surrogateescape"))
    return {"token": text, "logprob": token.logprob, "bytes": list(text.encode())}


async def _send_line(exchange, record, last=False):
    exchange.begin_stream("application/x-ndjson")
    padding = {"padding": "x" * exchange.framing.padding} if exchange.framing.padding else {}
    await exchange.send_chunk(json.dumps(record | padding, ensure_ascii=False) + "\n", last)

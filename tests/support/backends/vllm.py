"""vLLM's /v1/completions. tests/recorded holds it to 0.35.0; older versions follow their source."""

import math
import re
from types import MappingProxyType

from gateway.upstream.dialects.base import parse_version
from tests.support.backends.base import Backend, Refusal, finite
from tests.support.backends.detokenizer import (
    BROKEN,
    Detokenizer,
    decode,
    ordinary_pieces,
    vocabulary_of,
)
from tests.support.backends.script import Fault, Token

# What a model's generation_config.json might hold. It fills in whatever a request leaves out.
_DEFAULTS = {
    "temperature": 0.6,
    "top_k": 20,
    "top_p": 0.9,
    "min_p": 0.05,
    "repetition_penalty": 1.05,
    "frequency_penalty": 0.1,
    "presence_penalty": 0.1,
}
_RANGES = {
    "temperature": (0, 2),
    "top_k": (-1, 2**63),
    "top_p": (1e-45, 1),
    "min_p": (0, 1),
    "repetition_penalty": (1e-45, math.inf),
    "frequency_penalty": (-2, 2),
    "presence_penalty": (-2, 2),
    "seed": (-(2**63), 2**63 - 1),
    "max_tokens": (1, math.inf),
}
_FLOOR = -9999.0
_APART = (("prompt_token_ids",), ("finish_reason", "stop_reason"))


def _error(status, kind, message, param=None):
    error = {"message": message, "type": kind, "param": param, "code": status}
    return Refusal(status, {"error": error})


def _invalid(message, param=None):
    return _error(400, "BadRequestError", message, param)


class Vllm(Backend):
    """For another model than the tiny one, set `vocabulary_size` and override `score`."""

    dialect = "vllm"
    generation_paths = ("/v1/completions",)
    open_paths = ("/health", "/version", "/tokenize", "/detokenize")
    honours = frozenset({*_DEFAULTS, "logit_bias"} - {"temperature", "top_p"})
    scores_prompts = True
    faults = MappingProxyType(
        {
            Fault.ERROR: _error(500, "InternalServerError", "Internal server error"),
            Fault.OVERLOADED: _error(503, "ServiceUnavailableError", "Too many queued requests"),
            Fault.INVALID: _invalid("Failed to transform json schema into a grammar"),
        }
    )

    def __init__(
        self, version="0.35.0", *, rust=False, names=("tiny",), adapters=(), root=None, **options
    ):
        """`root` is what the server was started with. By default it is the model's folder."""
        super().__init__(**options)
        self.version = version
        self.vocabulary_size = len(vocabulary_of(self.model))
        self.rust = rust
        self.names = names
        self.adapters = adapters
        self.root = root or str(self.model.folder)

    def reset(self):
        super().reset()
        self.dead = False
        self.tokens_per_record = 1  # more when the reader lags, or under speculative decoding
        self.record_ends = None  # instead: the counts of tokens after which a record is sent
        self.finish_reason = None  # replaces the true one
        self.cached_tokens = None  # a number, as under --enable-prompt-tokens-details
        self.takes_gbnf = True  # not so with outlines as its grammar backend

    def score(self, ids):
        """A `Token` for each prompt position after the first, with its `top` in order."""
        pieces = vocabulary_of(self.model)
        return [Token(pieces[id], -1.0 - at, forced_id=id) for at, id in enumerate(ids[1:])]

    def routes(self):
        return {
            "GET /version": self._version,
            "GET /v1/models": self._models,
            "POST /tokenize": self._tokenize,
            "POST /detokenize": lambda body: {"prompt": self.model.decode(body["tokens"])},
        }

    async def handle(self, exchange):
        if exchange.path == "/health":  # which has no body
            self.paths.append(exchange.path)
            return await exchange.send(503 if self.dead else 200, "", {})
        return await super().handle(exchange)

    async def refuse(self, refusal, exchange, call=None):
        if self.rust and refusal.status == 404 and not refusal.body:
            return await exchange.send(404, "", {})
        if not refusal.body:
            body = {"error": "Unauthorized"} if refusal.status == 401 else {"detail": "Not Found"}
            refusal = Refusal(refusal.status, body)
        if exchange.streaming:
            await exchange.send_event(refusal.body)
            return await exchange.send_chunk("data: [DONE]\n\n", last=True)
        return await super().refuse(refusal, exchange)

    def understand(self, call):
        body = {name: value for name, value in call.body.items() if value is not None}
        self._check_model(body)
        self._check_values(body)
        call.stream = body.get("stream", False)
        call.prompt_ids = self._prompt_ids(body)
        call.prompt = self.model.decode(call.prompt_ids)
        call.max_tokens = min(body.get("max_tokens", 16), self.context - len(call.prompt_ids))
        call.sampling = {name: body.get(name, value) for name, value in _DEFAULTS.items()}
        call.sampling["top_k"] = max(0, call.sampling["top_k"])
        call.sampling["logit_bias"] = {int(k): v for k, v in body.get("logit_bias", {}).items()}
        call.greedy = call.sampling["temperature"] < 1e-5 or call.sampling["top_k"] == 1
        call.seed = None if body.get("seed") == -1 else body.get("seed")
        call.stops = body.get("stop", [])
        if self.since(0, 11):
            call.grammar = next(iter(body.get("structured_outputs", {}).values()), None)

    async def generate(self, call, tokens, exchange):
        if call.stream:
            exchange.begin_stream()
        self._check_grammar(call.body.get("structured_outputs", {}))
        reply = _Reply(self, call)
        async for token in tokens:
            reply.add(token)
            if not call.stream:
                if reply.finish:
                    return await exchange.send_json(200, reply.whole())
            elif reply.finish or self._ends_record(len(reply.tokens)):
                for record in reply.records():
                    await exchange.send_event(record)
                if reply.finish:
                    return await exchange.send_chunk("data: [DONE]\n\n", last=True)
        return None

    def since(self, *version):
        return parse_version(self.version) >= version

    def _ends_record(self, count):
        if self.record_ends is None:
            return count % self.tokens_per_record == 0
        return count in self.record_ends

    def _check_grammar(self, wanted):
        """This comes after a stream has begun."""
        if "grammar" in wanted and not self.takes_gbnf:
            raise _invalid(
                "Outlines structured outputs backend does not support grammar specifications"
            )
        if re.search(r"(?<!\\)\($", wanted.get("regex", "")):
            raise _invalid("Invalid structured outputs:" if self.rust else "Grammar error:")

    def _check_model(self, body):
        if (name := body.get("model")) and name not in (*self.names, *self.adapters):
            message = f"The model `{name}` does not exist. Valid aliases: {', '.join(self.names)}."
            raise _error(404, "NotFoundError", message, "model")

    def _check_values(self, body):
        for name, (low, high) in _RANGES.items():
            if name in body and not low <= body[name] <= high:
                raise _invalid(f"{name} must be in [{low}, {high}], got {body[name]}.")
        if body.get("top_k") == 0 and not self.since(0, 9):
            raise _invalid("top_k must be -1 (disable), or at least 1, got 0.")
        if body.get("min_tokens", 0) > body.get("max_tokens", 16):
            raise _invalid("min_tokens must be less than or equal to max_tokens")
        if len(body.get("stop", ())) > 4:
            too_many = "Too many stop strings" if self.rust else "List should have at most 4 items"
            raise _invalid(too_many, "stop")
        if "" in body.get("stop", ()):
            raise _invalid("stop cannot contain an empty string.")
        if body.get("max_tokens", 16) > self.context:
            raise _invalid(f"max_tokens cannot be greater than max_model_len={self.context}.")
        if body.get("stream") and body.get("prompt_logprobs"):
            raise _invalid("`prompt_logprobs` are not available when `stream=True`.")
        if body.get("stream_options") and not body.get("stream"):
            raise _invalid("Stream options can only be defined when `stream=True`.")
        if (top := body.get("logprobs", 0)) > self.max_top_logprobs:
            over = f"logprobs of {top}, which is greater than max allowed: {self.max_top_logprobs}"
            raise _invalid(over, "logprobs")

    def _prompt_ids(self, body):
        ids = body.get("prompt")
        if not ids:
            raise _invalid("Either prompt or prompt_embeds must be provided and non-empty.")
        if isinstance(ids, str):
            ids = self.model.encode(ids, body.get("add_special_tokens", True))
        for id in (*ids, *map(int, body.get("logit_bias", ())), *body.get("stop_token_ids", ())):
            if not 0 <= id < self.vocabulary_size:
                raise _invalid("out of vocabulary", "prompt" if self.rust else None)
        start = f"This model's maximum context length is {self.context} tokens. However, your"
        if len(ids) > self.context:
            count = len(ids) if self.rust else f"at least {len(ids)}"
            raise _invalid(f"{start} prompt contains {count} input tokens", "input_tokens")
        if len(ids) == self.context and self.rust:
            raise _invalid(f"{start} prompt fills it with {len(ids)} input tokens", "input_tokens")
        if len(ids) == self.context:
            raise _invalid("max_tokens must be at least 1, got 0.", "max_tokens")
        return ids

    def _version(self, body):
        front_end = {"rust_frontend_version": self.version} if self.rust else {}
        return {"version": self.version} | front_end

    def _tokenize(self, body):
        self._check_model(body)
        ids = self.model.encode(body["prompt"], body.get("add_special_tokens", True))
        return {"count": len(ids), "max_model_len": self.context, "tokens": ids, "token_strs": None}

    def _models(self, body):
        base = {"root": self.root, "parent": None, "max_model_len": self.context}
        adapter = {"parent": self.names[0], "max_model_len": None}
        cards = [base | {"id": name} for name in self.names]
        cards += [adapter | {"id": name, "root": f"/adapters/{name}"} for name in self.adapters]
        owner = "vllm-frontend-rs" if self.rust else "vllm"
        data = [card | {"object": "model", "created": 0, "owned_by": owner} for card in cards]
        return {"object": "list", "data": data}


class _Reply:
    """One answer, and the records that tell it."""

    def __init__(self, engine, call):
        self.tokens = []
        self.finish = None
        self._engine = engine
        self._call = call
        self._matched = None
        self._text = ""
        self._spellings = []
        self._sent_tokens = self._sent_text = 0
        prompt = ordinary_pieces(engine.model, call.prompt_ids)
        self._recent = []
        if decode(engine.model, prompt).endswith(BROKEN):  # it takes all of it for new text
            self._detokenizer = Detokenizer(engine.model, waiting=prompt)
        else:
            self._detokenizer = Detokenizer(engine.model, before=prompt)

    def add(self, token):
        body = self._call.body
        self.tokens.append(token)
        self._spellings.append(self._spelled(token, self._recent))
        self._recent = [*self._recent[-2:], token.utf8]
        if not (token.special and body.get("skip_special_tokens", True)):
            self._detokenizer.add(token.utf8)
        old = len(self._text)
        self._text += self._detokenizer.take()
        if self._cut_at_a_stop(old):
            return
        if token.id in body.get("stop_token_ids", ()) and not token.ends:
            self.finish, self._matched = "stop", token.id
        elif token.ends and not body.get("ignore_eos"):
            self.finish = "stop"
        elif len(self.tokens) == self._call.max_tokens:
            self.finish = "length"
        if self.finish and self._engine.rust:  # Python's never sends what it held back
            self._text += self._detokenizer.peek()

    def _cut_at_a_stop(self, old):
        call, text = self._call, self._text
        if len(self.tokens) <= call.body.get("min_tokens", 0):
            return False
        starts = [(text.find(stop, max(0, old - len(stop) + 1)), stop) for stop in call.stops]
        if found := [(start + len(stop), stop) for start, stop in starts if start >= 0]:
            assert call.body["include_stop_str_in_output"], "the text would lag behind the tokens"
            end, self._matched = min(found)
            self._text, self.finish, call.ended_at_stop = text[:end], "stop", True
        return bool(found)

    def _spelled(self, token, before):
        """Python's spells part of a character as nothing, and its last part as all of it."""
        text = token.utf8.decode(errors="replace")
        if self._engine.rust or not text.endswith(BROKEN):
            return text
        for count in range(1, len(before) + 1):
            joined = b"".join([*before[-count:], token.utf8]).decode(errors="replace")
            if not joined.endswith(BROKEN):
                return joined
        return ""

    def _score(self, token):
        if self._engine.rust and math.isnan(token.logprob):
            return _FLOOR
        return finite(max(token.logprob, _FLOOR))  # NaN gets through, as it does there

    def _choice(self):
        """What has not been sent yet."""
        body, first = self._call.body, self._sent_tokens
        tokens, spellings = self.tokens[first:], self._spellings[first:]
        choice = {"index": 0, "text": self._text[self._sent_text :], "logprobs": None}
        choice["finish_reason"] = self.finish and (self._engine.finish_reason or self.finish)
        choice["stop_reason"] = self._matched
        if (top := body.get("logprobs")) is not None:
            choice["logprobs"] = {
                "tokens": spellings,
                "token_logprobs": list(map(self._score, tokens)),
                "top_logprobs": [
                    self._top(*one, top) for one in zip(tokens, spellings, strict=True)
                ],
            }
        if body.get("return_token_ids") and self._engine.since(0, 10, 2):
            choice["token_ids"] = [token.id for token in tokens]
            choice["prompt_token_ids"] = None if first else self._call.prompt_ids
        self._sent_tokens, self._sent_text = len(self.tokens), len(self._text)
        return choice

    def _top(self, token, spelling, count):
        others = [one for one in token.alternatives(count) if one.utf8 != token.utf8]
        listed = {self._spelled(one, ()): self._score(one) for one in others}
        return {spelling: self._score(token)} | listed

    def _record(self, choices):
        envelope = {"id": "cmpl-1", "object": "text_completion", "created": 0}
        return envelope | {"model": self._call.body["model"], "choices": choices}

    def _usage(self):
        size, count, cached = (
            len(self._call.prompt_ids),
            len(self.tokens),
            self._engine.cached_tokens,
        )
        usage = {"prompt_tokens": size, "completion_tokens": count, "total_tokens": size + count}
        details = {} if cached is None else {"prompt_tokens_details": {"cached_tokens": cached}}
        return {"usage": usage | details}

    def records(self):
        choice = self._choice()
        choices = _apart(choice) if self._engine.rust else [choice]
        records = [self._record([one]) for one in choices]
        if self.finish and self._call.body.get("stream_options", {}).get("include_usage"):
            records.append(self._record([]) | self._usage())
        return records

    def whole(self):
        choice = self._choice() | {"prompt_logprobs": None}
        scores = choice["logprobs"]["token_logprobs"] if choice["logprobs"] else []
        if (top := self._call.body.get("prompt_logprobs")) is not None:
            scored = self._engine.score(self._call.prompt_ids)
            rows = [self._prompt_row(scored, at, top) for at in range(len(scored))]
            choice["prompt_logprobs"] = [None, *rows]
            scores = scores + list(map(self._score, scored))
        if None in scores:
            raise _invalid("Out of range float values are not JSON compliant")
        return self._record([choice]) | self._usage()

    def _prompt_row(self, scored, at, top):
        token, before = scored[at], [one.utf8 for one in scored[max(0, at - 3) : at]]
        ranked = [(top + 1, token), *enumerate(token.alternatives(top), 1)]
        return {
            str(one.id): {
                "logprob": self._score(one),
                "rank": 0 if math.isnan(one.logprob) else rank,
                "decoded_token": self._spelled(one, before),
            }
            for rank, one in ranked
        }


def _apart(choice):
    """The Rust front end gives the prompt and the end a record each, and leaves out most nulls."""
    empty = {"index": 0, "text": "", "finish_reason": None, "token_ids": []}
    prompt, end = ({name: choice.pop(name, None) for name in names} for names in _APART)
    choices = [empty | prompt] if prompt["prompt_token_ids"] else []
    choices.append(empty | _present(choice))
    return [*choices, empty | _present(end)] if end["finish_reason"] else choices


def _present(fields):
    return {name: value for name, value in fields.items() if value is not None}

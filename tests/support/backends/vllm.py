"""vLLM 0.35's /v1/completions, as its source reads."""

import math
from types import MappingProxyType

from tests.support.backends.base import Backend, Refusal, finite, utf8_decoder
from tests.support.backends.script import Fault, Token
from tests.support.model import VOCABULARY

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


def _error(status, kind, message):
    error = {"message": message, "type": kind, "param": None, "code": status}
    return Refusal(status, {"error": error})


def _invalid(message):
    return _error(400, "BadRequestError", message)


def _floored(token):
    return finite(max(token.logprob, -9999.0))  # NaN gets through, as it does there


class Vllm(Backend):
    """For another model than the tiny one, set `vocabulary_size` and override `score`."""

    dialect = "vllm"
    generation_paths = ("/v1/completions",)
    open_paths = ("/health", "/version", "/tokenize", "/detokenize")
    honours = frozenset({*_DEFAULTS, "logit_bias"} - {"temperature", "top_p"})
    scores_prompts = True
    vocabulary_size = len(VOCABULARY)
    faults = MappingProxyType(
        {
            Fault.ERROR: _error(500, "InternalServerError", "Internal server error"),
            Fault.OVERLOADED: _error(503, "ServiceUnavailableError", "Too many queued requests"),
            Fault.INVALID: _invalid("Failed to transform json schema into a grammar"),
        }
    )

    def __init__(self, version="0.35.0", *, names=("tiny",), adapters=(), root=None, **options):
        """`root` is what the server was started with. By default it is the model's folder."""
        super().__init__(**options)
        self.version = version
        self.names = names
        self.adapters = adapters
        self.root = root or str(self.model.folder)

    def reset(self):
        super().reset()
        self.dead = False
        self.tokens_per_record = 1  # more when the reader lags, or under speculative decoding
        self.finish_reason = None  # replaces the true one

    def score(self, ids):
        """A `Token` for each prompt position after the first, with its `top` in order."""
        return [Token(VOCABULARY[id], -1.0 - at, forced_id=id) for at, id in enumerate(ids[1:])]

    def routes(self):
        return {
            "GET /health": self._health,
            "GET /version": lambda body: {"version": self.version},
            "GET /v1/models": self._models,
            "POST /tokenize": self._tokenize,
            "POST /detokenize": lambda body: {"prompt": self.model.decode(body["tokens"])},
        }

    async def refuse(self, refusal, exchange, call=None):
        if not refusal.body:
            body = {"error": "Unauthorized"} if refusal.status == 401 else {"detail": "Not Found"}
            refusal = Refusal(refusal.status, body)
        await super().refuse(refusal, exchange)

    def understand(self, call):
        body = {name: value for name, value in call.body.items() if value is not None}
        self._check_model(body)
        self._check_values(body)
        call.stream = body.get("stream", False)
        call.prompt_ids = self._prompt_ids(body)
        call.prompt = self.model.decode(call.prompt_ids)
        call.max_tokens = min(body.get("max_tokens", 16), self.context - len(call.prompt_ids))
        call.sampling = {name: body.get(name, value) for name, value in _DEFAULTS.items()}
        call.sampling["logit_bias"] = {int(k): v for k, v in body.get("logit_bias", {}).items()}
        call.greedy = call.sampling["temperature"] < 1e-5 or call.sampling["top_k"] == 1
        call.seed = None if body.get("seed") == -1 else body.get("seed")
        call.stops = body.get("stop", [])
        if not self.version.startswith("0.10."):
            call.grammar = next(iter(body.get("structured_outputs", {}).values()), None)

    async def generate(self, call, tokens, exchange):
        if call.stream:
            exchange.begin_stream()
        decoder, spelling = utf8_decoder(), utf8_decoder()
        text, sent, rows, count = "", 0, [], 0
        async for token in tokens:
            count += 1
            rows.append((token, spelling.decode(token.utf8)))
            hidden = token.special and call.body.get("skip_special_tokens", True)
            new = "" if hidden else decoder.decode(token.utf8)
            text, finish, matched = self._check_end(call, token, text, new, count)
            if finish or (call.stream and len(rows) == self.tokens_per_record):
                choice = {"index": 0, "text": text[sent:], "stop_reason": matched}
                choice["finish_reason"] = finish and (self.finish_reason or finish)
                choice |= _lists(call, rows, first=count == len(rows))
                record = {"id": "cmpl-1", "object": "text_completion", "choices": [choice]}
                if not call.stream:
                    return await exchange.send_json(200, self._whole(call, record, count))
                await exchange.send_event(record)
                sent, rows = len(text), []
            if finish:
                return await exchange.send_chunk("data: [DONE]\n\n", last=True)
        return None

    def _check_end(self, call, token, old, new, count):
        text = old + new
        ends = [(text.find(stop, max(0, len(old) - len(stop) + 1)), stop) for stop in call.stops]
        if found := [(start + len(stop), stop) for start, stop in ends if start >= 0]:
            assert call.body["include_stop_str_in_output"], "the text would lag behind the tokens"
            end, stop = min(found)
            call.ended_at_stop = True
            return text[:end], "stop", stop
        if token.ends or token.id in call.body.get("stop_token_ids", ()):
            return text, "stop", None if token.ends else token.id
        return text, "length" if count == call.max_tokens else None, None

    def _whole(self, call, record, count):
        (choice,) = record["choices"]
        scores = choice["logprobs"]["token_logprobs"] if choice["logprobs"] else []
        if (top := call.body.get("prompt_logprobs")) is not None:
            scored = self.score(call.prompt_ids)
            choice["prompt_logprobs"] = [None, *(_prompt_row(token, top) for token in scored)]
            scores = scores + [_floored(token) for token in scored]
        if None in scores:
            raise _invalid("Out of range float values are not JSON compliant: nan")
        size = len(call.prompt_ids)
        usage = {"prompt_tokens": size, "completion_tokens": count, "total_tokens": size + count}
        return record | {"usage": usage}

    def _check_model(self, body):
        if (name := body.get("model")) and name not in (*self.names, *self.adapters):
            message = f"The model `{name}` does not exist. Valid aliases: {', '.join(self.names)}."
            raise _error(404, "NotFoundError", message)

    def _check_values(self, body):
        for name, (low, high) in _RANGES.items():
            if name in body and not low <= body[name] <= high:
                raise _invalid(f"{name} must be in [{low}, {high}], got {body[name]}.")
        if len(body.get("stop", ())) > 4 or "" in body.get("stop", ()):
            raise _invalid("stop takes at most 4 strings, and no empty one.")
        if body.get("max_tokens", 16) > self.context:
            raise _invalid(f"max_tokens cannot be greater than max_model_len={self.context}.")
        if body.get("stream") and body.get("prompt_logprobs"):
            raise _invalid("`prompt_logprobs` are not available when `stream=True`.")
        if body.get("stream_options") and not body.get("stream"):
            raise _invalid("Stream options can only be defined when `stream=True`.")
        if (top := body.get("logprobs", 0)) > self.max_top_logprobs:
            raise _invalid(
                f"Requested sample logprobs of {top}, which is greater than max allowed: "
                f"{self.max_top_logprobs}"
            )

    def _prompt_ids(self, body):
        ids = body.get("prompt")
        if not ids:
            raise _invalid("Either prompt or prompt_embeds must be provided and non-empty.")
        if isinstance(ids, str):
            ids = self.model.encode(ids, body.get("add_special_tokens", True))
        for id in (*ids, *map(int, body.get("logit_bias", ())), *body.get("stop_token_ids", ())):
            if not 0 <= id < self.vocabulary_size:
                raise _invalid(f"Token id {id} is out of vocabulary")
        if len(ids) > self.context:
            raise _invalid(
                f"This model's maximum context length is {self.context} tokens. However, your "
                f"prompt contains {len(ids)} input tokens, which exceeds this limit."
            )
        if len(ids) == self.context:
            raise _invalid(
                f"The decoder prompt (length {len(ids)}) plus the number of requested output "
                f"tokens (at least 1) is longer than the maximum model length of {self.context}."
            )
        return ids

    def _health(self, body):
        if self.dead:
            raise Refusal(503, "dead")
        return ""

    def _tokenize(self, body):
        self._check_model(body)
        ids = self.model.encode(body["prompt"], body.get("add_special_tokens", True))
        return {"count": len(ids), "max_model_len": self.context, "tokens": ids}

    def _models(self, body):
        base = {"root": self.root, "parent": None, "max_model_len": self.context}
        adapter = {"parent": self.names[0], "max_model_len": None}
        cards = [base | {"id": name} for name in self.names]
        cards += [adapter | {"id": name, "root": f"/adapters/{name}"} for name in self.adapters]
        data = [card | {"object": "model", "owned_by": "vllm"} for card in cards]
        return {"object": "list", "data": data}


def _spelled(token):
    """Part of a character reads as nothing."""
    text = token.utf8.decode(errors="replace")
    return "" if text.endswith("\ufffd") else text


def _lists(call, rows, first):
    lists = {"logprobs": None}
    if (top := call.body.get("logprobs")) is not None:
        lists["logprobs"] = {
            "tokens": [piece for _, piece in rows],
            "token_logprobs": [_floored(token) for token, _ in rows],
            "top_logprobs": [
                {piece: _floored(token)}
                | {_spelled(one): _floored(one) for one in token.alternatives(top) if one != token}
                for token, piece in rows
            ],
        }
    if call.body.get("return_token_ids"):
        lists["token_ids"] = [token.id for token, _ in rows]
        lists["prompt_token_ids"] = call.prompt_ids if first else None
    return lists


def _prompt_row(token, top):
    ranked = [(top + 1, token), *enumerate(token.alternatives(top), 1)]
    return {
        str(one.id): {"logprob": _floored(one), "rank": rank, "decoded_token": _spelled(one)}
        for rank, one in ranked
    }

"""Text Generation Inference, as its router and shards behave from 0.8.2 to 3.3."""

import re
from dataclasses import dataclass, field, replace
from types import MappingProxyType

from tests.support.backends import tgi_validation as validation
from tests.support.backends.base import Backend, Refusal, finite
from tests.support.backends.script import EOS, NAN, Fault, Token, special
from tests.support.model import END_OF_TEXT, SPECIAL_TOKENS, VOCABULARY

VERSIONS = ("0.8.2", "1.4.5", "2.0.2", "2.4.1", "3.0.1", "3.3.6-dev0")
ROUND = 1024
# Below this, logits divided by the temperature overflow float16.
NAN_TEMPERATURE = 3e-4


@dataclass
class _Output:
    tokens: list = field(default_factory=list)
    top_tokens: list = field(default_factory=list)
    earlier_text: str = ""  # of the rounds before this one
    visible: bytes = b""
    unspelled: bytes = b""  # it has no text yet, since that would end in U+FFFD
    stop_buffer: str = ""

    def add(self, token, alternatives):
        self.unspelled += token.utf8
        text = self.unspelled.decode(errors="replace")
        text, self.unspelled = ("", self.unspelled) if text.endswith("\ufffd") else (text, b"")
        self.tokens.append(_describe(token, text))
        self.top_tokens.append([_describe(one) for one in token.alternatives(alternatives)])
        self.visible += b"" if token.special else token.utf8
        self.stop_buffer = (self.stop_buffer + text)[-300:]


class Tgi(Backend):
    dialect = "tgi"
    generation_paths = ("/generate", "/generate_stream")
    open_paths = ("/info", "/health")
    honours = frozenset({"top_k", "repetition_penalty"})
    max_top_logprobs = 5
    faults = MappingProxyType(
        {
            Fault.ERROR: validation.shard_error("CUDA out of memory"),
            Fault.OVERLOADED: Refusal(
                429, {"error": "Model is overloaded", "error_type": "overloaded"}
            ),
            Fault.INVALID: validation.invalid("tokenizer error unusable input"),
        }
    )

    def __init__(self, version=VERSIONS[-1], *, max_input=None, info=None, scores=False, **options):
        """`info` overrides fields of `/info`. By default `model_id` is the model's folder.

        `scores` is `--enable-prefill-logprobs`.
        """
        super().__init__(**options)
        self.version = version
        self.max_input = max_input or self.context - 1
        self.info = info or {}
        self.scores = scores

    def reset(self):
        super().reset()
        self.grammar_support = True

    def since(self, version):
        ours, theirs = (tuple(map(int, re.findall(r"\d+", v)[:3])) for v in (self.version, version))
        return ours >= theirs

    def routes(self):
        routes = {"GET /info": self._info}
        return routes | ({"POST /tokenize": self._tokenize} if self.since("1.4.0") else {})

    async def handle(self, exchange):
        if exchange.path == "/health":
            return await exchange.send(200)
        return await super().handle(exchange)

    def parse(self, exchange):
        if exchange.method == "POST":
            if not exchange.headers.get("content-type", "").startswith("application/json"):
                raise Refusal(415, "Expected request with `Content-Type: application/json`")
            if len(exchange.body) > (2_000_000 if self.since("2.4.1") else 2 * 1024 * 1024):
                raise Refusal(413, "Failed to buffer the request body: length limit exceeded")
        return super().parse(exchange)

    def understand(self, call):
        call.stream = call.path == "/generate_stream"
        given = validation.decode(self, call.body)
        call.prompt = call.body["inputs"]
        call.prompt_ids = self.model.encode(call.prompt)
        if "truncate" in given:
            call.prompt_ids = call.prompt_ids[-given["truncate"] :]
        call.max_tokens = given.get("max_new_tokens", self._default_limit(len(call.prompt_ids)))
        call.stops = given.get("stop", [])
        call.seed = given.get("seed")
        call.grammar = given.get("grammar", {}).get("value") or None
        neutral = {"temperature": 1, "top_p": 1, "top_k": 0, "typical_p": 1}
        warped = any(given.get(name, value) != value for name, value in neutral.items())
        call.greedy = not (given.get("do_sample") or warped)
        neutral |= {"repetition_penalty": 1, "frequency_penalty": 0}
        call.sampling = {name: given.get(name, value) for name, value in neutral.items()}
        validation.check_values(self, given, call)
        self._check_length(len(call.prompt_ids), self._round_size(call))
        validation.check_grammar(self, given.get("grammar"))

    async def refuse(self, refusal, exchange, call=None):
        if call and call.stream and isinstance(refusal.body, dict):
            await exchange.send_event(refusal.body, self.since("2.1.0"), last=True)
        elif refusal.body == "":
            await exchange.send(refusal.status)
        else:
            await super().refuse(refusal, exchange)

    async def generate(self, call, tokens, exchange):
        given = validation.decode(self, call.body)
        if call.stream:
            exchange.begin_stream()
        output, reason = _Output(), None
        while not reason:
            token = await anext(tokens, EOS)
            if call.sampling["temperature"] < NAN_TEMPERATURE:
                token = special(END_OF_TEXT, logprob=NAN)
            output.add(token, given.get("top_n_tokens", 0))
            reason = self._finish_reason(call, token, output)
            if call.stream:
                event = self._event(call, given, output, reason)
                await exchange.send_event(event, self.since("2.1.0"), last=bool(reason))
            if not reason and len(output.tokens) % self._round_size(call) == 0:
                output.earlier_text += self._round_text(output)
                output.visible, output.unspelled, output.stop_buffer = b"", b"", ""
                resubmitted = replace(call, prompt=call.prompt + output.earlier_text)
                tokens = self.tokens_for(resubmitted, exchange)
        if not call.stream:
            counted = {"x-prompt-tokens": len(call.prompt_ids)} if self.since("1.4.0") else {}
            await exchange.send_json(200, self._reply(call, given, output, reason), counted)

    def _info(self, body):
        info = {
            "model_id": str(self.model.folder),
            "model_sha": None,
            "model_pipeline_tag": "text-generation",
            "max_concurrent_requests": 128,
            "max_best_of": 2,
            "max_stop_sequences": 4,
            "max_input_tokens" if self.since("2.1.0") else "max_input_length": self.max_input,
            "max_total_tokens": self.context,
            "validation_workers": 2,
            "version": self.version,
            "sha": None,
            "docker_label": None,
        }
        if not self.since("2.3.0"):
            info |= {"model_dtype": "torch.float16", "model_device_type": "cuda"}
            info |= {"waiting_served_ratio": 1.2, "max_batch_total_tokens": 32000}
            info |= {"max_waiting_tokens": 20}
            info |= {"max_batch_size": None} if self.since("1.4.1") else {}
        info |= {"max_client_batch_size": 4} if self.since("2.0.1") else {}
        info |= {"router": "text-generation-router"} if self.since("2.0.3") else {}
        return info | self.info

    def _tokenize(self, body):
        validation.decode(self, body)
        tokens, start = [], 0
        for index in self.model.encode(body["inputs"]):
            added = self.model.adds_bos and not tokens
            stop = start + (0 if added else len(VOCABULARY[index]))
            # Byte offsets cut characters, so the text is wrong for all but ASCII, as before 3.3.
            text = body["inputs"][start:stop]
            tokens.append({"id": index, "text": text, "start": start, "stop": stop})
            start = stop
        return tokens

    def _default_limit(self, prompt_tokens):
        if self.since("3.0.0"):
            return max(self.context - prompt_tokens, 0)
        return 100 if self.since("1.3.3") else 20

    def _round_size(self, call):
        limited = call.body.get("parameters", {}).get("max_new_tokens") is not None
        stitched = self.since("3.1.1" if limited else "3.0.0")
        return min(call.max_tokens, ROUND) if stitched else call.max_tokens

    def _check_length(self, prompt_tokens, new_tokens):
        if prompt_tokens + new_tokens > self.context:
            raise validation.invalid(
                f"`inputs` tokens + `max_new_tokens` must be <= {self.context}. "
                f"Given: {prompt_tokens} `inputs` tokens and {new_tokens} `max_new_tokens`"
            )
        if prompt_tokens > self.max_input:
            raise validation.invalid(
                f"`inputs` must have less than {self.max_input} tokens. Given: {prompt_tokens}"
            )

    def _finish_reason(self, call, token, output):
        count, size = len(output.tokens), self._round_size(call)
        if count % size == 0:
            if count >= call.max_tokens:
                return "length"
            try:
                self._check_length(len(call.prompt_ids) + count, size)
            except Refusal:
                return "length"
            return None
        if token.ends:
            return "eos_token"
        if any(re.search(f"{re.escape(stop)}$", output.stop_buffer) for stop in call.stops):
            return "stop_sequence"
        return None

    def _round_text(self, output):
        text = output.visible.decode(errors="replace")
        if text.endswith("\ufffd") and self.since("1.1.0"):
            text = ""
        return text

    def _text(self, call, given, output):
        text = output.earlier_text + self._round_text(output)
        return call.prompt + text if given.get("return_full_text") else text

    def _event(self, call, given, output, reason):
        event = {"index": len(output.tokens)} if self.since("1.4.0") else {}
        event |= {"token": output.tokens[-1], "generated_text": None, "details": None}
        if output.top_tokens[-1]:
            event["top_tokens"] = output.top_tokens[-1]
        if reason:
            event["generated_text"] = self._text(call, given, output)
        if reason and given.get("details"):
            counted = {"input_length": len(call.prompt_ids)} if self.since("2.3.0") else {}
            event["details"] = _summary(call, output, reason) | counted
        return event

    def _reply(self, call, given, output, reason):
        reply = {"generated_text": self._text(call, given, output)}
        if given.get("details") or given.get("decoder_input_details"):
            # From 3.0.0 `prefill` stays empty unless the server was started with a flag.
            asked = given.get("decoder_input_details") or not self.since("0.9.0")
            scored = call.prompt_ids if asked and (self.scores or not self.since("3.0.0")) else []
            prefill = [
                {"id": index, "text": self.model.decode([index]), "logprob": -1.5 if at else None}
                for at, index in enumerate(scored)
            ]
            details = _summary(call, output, reason) | {"prefill": prefill, "tokens": output.tokens}
            details |= {"top_tokens": output.top_tokens} if any(output.top_tokens) else {}
            reply["details"] = details
        return reply


def unflagged(text):
    """A special token that arrives with `special: false`, as before 2.0.2."""
    return Token(text, forced_id=SPECIAL_TOKENS.index(text))


def _describe(token, text=None):
    text = token.utf8.decode(errors="replace") if text is None else text
    return {
        "id": token.id,
        "text": text,
        "logprob": finite(token.logprob),
        "special": token.special,
    }


def _summary(call, output, reason):
    seed = None if call.greedy else 1234 if call.seed is None else call.seed
    return {"finish_reason": reason, "generated_tokens": len(output.tokens), "seed": seed}

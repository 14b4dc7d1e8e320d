"""Ollama, through /api/generate in raw mode. From 0.30 it runs models on llama.cpp's server."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

import orjson

from gateway.core.errors import (
    BackendFault,
    GatewayError,
    backend_error,
    nan_output,
    prompt_too_long,
    unsupported,
)
from gateway.core.events import Cause, Step, Token
from gateway.core.request import BackendCall, Format, Json
from gateway.grammar import fields
from gateway.upstream.dialects.alignment import align
from gateway.upstream.dialects.base import (
    Capabilities,
    Decoder,
    Dialect,
    Facts,
    Fetch,
    Wanted,
    choose_model,
    logprob,
    looping,
    parse_version,
    refusal,
    status_error,
    unreadable_image,
)
from gateway.upstream.dialects.marks import with_marks

# Ollama's default context depends on its memory, and no route reports it. It is at least this.
DEFAULT_CONTEXT = 4096

_FIRST_WITH_LOGPROBS = (0, 12, 11)
_FIRST_ON_LLAMA_SERVER = (0, 30, 0)
# Control tokens of gpt-oss. Unlike other control tokens, llama.cpp keeps them in the text.
_ALWAYS_WRITTEN = {"<|start|>", "<|channel|>", "<|message|>", "<|constrain|>", "<|end|>"}
_CAUSES: dict[str, Cause] = {"stop": "eos", "length": "length"}  # it is given no stops
_RANDOM_SEED = 2**32 - 1
_CONTROL_TOKEN = 3  # GGUF's token type
_MOST_REPEATS = 30  # after so many equal pieces it drops the answer, with no last record
_IMAGE_MARK = "[img-"
_HUB_NAME = re.compile(r"(?:hf|huggingface)\.co/([^/:]+/[^/:]+)")
_STORED_CONTEXT = re.compile(r"^num_ctx +(\d+)$", re.MULTILINE)
_JINJA = re.compile(r"{%-?\s*endfor")
_OVERFLOW = re.compile(r"exceeds the (available )?context")
# From 0.30 a message may be the whole of llama.cpp's error.
_PASSED_ON = re.compile(r'{"error":{"code":\d+,"message":("(?:[^"\\]|\\.)*")')
# In mid-stream the runner's "failed to encode … NaN" is itself read as JSON, up to its "i".
_NAN = re.compile(r"\bNaN\b|invalid character 'i' in literal false")
# From llama.cpp, from its own runner around that, and from Go's decoders.
_BAD_IMAGE = re.compile(
    r"Failed to load image|mtmd embedding from image|image: unknown format"
    r"|png: |(?:invalid|unsupported) JPEG"
)
_MISTAKE = re.compile(
    r'invalid format|invalid JSON schema|option "\w+" must be|invalid image index|no input provided'
    r"|unable to create sampling context|vocabulary required for format"
)


class Ollama(Dialect):
    name = "ollama"
    oldest_checked = "0.24.0"
    image_mark = _IMAGE_MARK

    def __init__(self, facts: Facts) -> None:
        super().__init__(facts)
        self.can = replace(self.can, images=_IMAGE_MARK in facts.triggers)
        self.on_llama_server = _on_llama_server(facts)

    @classmethod
    def capabilities(cls, version: tuple[int, ...]) -> Capabilities:
        # Its frequency and presence penalties are not OpenAI's: they count the prompt too, and
        # look at only the last 64 tokens.
        hints = {"top_p", "top_k", "min_p", "seed"}
        if version >= _FIRST_ON_LLAMA_SERVER:  # until then, one of its two runners ignores these
            hints |= {"typical_p", "repetition_penalty"}
        return Capabilities(
            hints=frozenset(hints),
            marks_specials=False,
            stops=0,  # it garbles logprobs at a stop, and does not say that one matched
            top_logprobs=True,
            json_schema=True,
            whole_needs_logprobs=True,
        )

    @classmethod
    async def detect(cls, fetch: Fetch, wanted: Wanted) -> Self | None:
        about = await fetch("/api/version", None)  # SGLang imitates the other routes
        if not (isinstance(about, dict) and "version" in about):
            return None
        tags = await fetch("/api/tags", None)
        if not (isinstance(tags, dict) and "models" in tags):
            return None
        version = "unknown" if about["version"] == "0.0.0" else about["version"]  # from source
        if parse_version(version) < _FIRST_WITH_LOGPROBS:
            message = f"Ollama {version} gives no logprobs. Upgrade it to 0.12.11 or later."
            raise BackendFault("backend_unavailable", message)
        local = {_short(m["name"]): m for m in tags["models"] or () if not m.get("remote_host")}
        named = replace(wanted, model=_short(wanted.model or ""), name=_short(wanted.name or ""))
        name = choose_model(list(local), named, next(iter(local)) if len(local) == 1 else None)
        digest, known = local[name]["digest"], wanted.known
        if known and (known.model_id, known.version, known.revision) == (name, version, digest):
            return cls(known)
        shown = await fetch("/api/show", {"model": name, "verbose": True})
        return cls(_described(Facts(name, version, digest), shown, wanted.context))

    def encode(self, call: BackendCall) -> tuple[str, Json]:
        sampling = call.sampling
        options: Json = {
            "num_ctx": self.facts.context,
            "num_predict": call.max_tokens or -1,
            # Its defaults, and any stored with the model, are not OpenAI's.
            "temperature": 0 if sampling.greedy else sampling.temperature,
            "top_k": min(sampling.top_k, 2**31 - 1),
            "top_p": sampling.top_p or 1.0,
            "min_p": sampling.min_p,
            "typical_p": sampling.typical_p,
            "repeat_penalty": sampling.repetition_penalty,
            "frequency_penalty": 0,
            "presence_penalty": 0,
            "seed": -1 if sampling.seed is None else sampling.seed % _RANDOM_SEED,
            "stop": [],  # clears the model's own
        }
        # On llama.cpp's server, NaN arrives as a logprob of 0. Asking for two alternatives reveals
        # it, because two tokens cannot both be certain.
        least = 2 if call.logprobs and self.on_llama_server else 0
        body = {
            "model": self.facts.model_id,
            "prompt": call.prompt.text,
            "raw": True,
            "stream": call.stream,
            "truncate": False,  # else a long prompt loses its middle in silence
            "shift": False,  # else a long answer loses the start of its context
            "think": False,  # else thoughts are taken out of the text, even in raw mode
            "logprobs": call.logprobs,
            "top_logprobs": max(least, call.top_logprobs),
            "options": options,
        }
        if images := call.prompt.images:
            marks = [f"{_IMAGE_MARK}{number}]" for number in range(len(images))]
            body["prompt"] = with_marks(call.prompt, marks, _IMAGE_MARK)
            body["images"] = [placed.image.base64 for placed in images]
        return "/api/generate", body | (call.constraint or {})

    def constraint(self, format: Format) -> Json:
        return fields.for_ollama(format)

    def decoder(self, call: BackendCall) -> Decoder:
        return _OllamaDecoder(call, self)

    def error(self, status: int, reply: Any) -> GatewayError:
        message = str(reply.get("error") if isinstance(reply, dict) else reply)
        if passed_on := _PASSED_ON.match(message):
            message = orjson.loads(passed_on[1])
        if _OVERFLOW.search(message):
            return prompt_too_long("too many", self.facts.context or "lower")
        if status == 500 and _MISTAKE.search(message):
            return refusal(message)
        if _BAD_IMAGE.search(message):
            return unreadable_image()
        if status == 500 and _NAN.search(message):
            return nan_output()
        if status == 503 and "server busy" in message:
            status = 429
        return status_error(status, message)

    async def special_tokens(self, fetch: Fetch) -> dict[int, str]:
        return dict(self.facts.extra["specials"])


def _short(name: str) -> str:
    return name.removesuffix(":latest")


def _on_llama_server(facts: Facts) -> bool:
    return parse_version(facts.version) >= _FIRST_ON_LLAMA_SERVER


def _described(facts: Facts, shown: Json, context: int | None) -> Facts:
    """Adds what /api/show says. Its template is used only if it is Jinja (from 0.30), not Go."""
    info = shown.get("model_info") or {}
    stored = _STORED_CONTEXT.search(shown.get("parameters") or "")
    context = context or (int(stored[1]) if stored else DEFAULT_CONTEXT)
    trained = info.get(f"{info.get('general.architecture')}.context_length")
    tokens = dict(enumerate(info.get("tokenizer.ggml.tokens") or ()))
    kinds = enumerate(info.get("tokenizer.ggml.token_type") or ())
    eos_id = info.get("tokenizer.ggml.eos_token_id", -1)
    hub = _HUB_NAME.match(facts.model_id)
    template = shown.get("template") or ""
    specials = {id: tokens[id] for id, kind in kinds if kind == _CONTROL_TOKEN}
    dropped = set(specials.values()) - _ALWAYS_WRITTEN if _on_llama_server(facts) else ()
    is_sentencepiece = info.get("tokenizer.ggml.model") == "llama"
    adds_space = info.get("tokenizer.ggml.add_space_prefix", True)
    return replace(
        facts,
        dtype=shown.get("details", {}).get("quantization_level"),
        repository=hub[1] if hub else None,
        context=min(context, trained or context),
        template=template if _JINJA.search(template) else None,
        bos=tokens.get(info.get("tokenizer.ggml.bos_token_id", -1)),
        eos=tokens.get(eos_id),
        adds_bos=info.get("tokenizer.ggml.add_bos_token"),
        triggers=(_IMAGE_MARK,) if "vision" in shown.get("capabilities", ()) else (),
        dropped=frozenset(dropped),
        extra={
            "specials": specials,
            "word_marks": is_sentencepiece and adds_space,
            "capabilities": shown.get("capabilities") or (),
        },
    )


class _OllamaDecoder(Decoder):
    def __init__(self, call: BackendCall, dialect: Ollama) -> None:
        super().__init__(call)
        self._dialect = dialect
        self._count = 0
        self._last_piece = ""
        self._repeats = 0

    def event(self, event: Any) -> Step:
        if "error" in event:
            raise self._dialect.error(event.get("status", 500), event)
        text = event["response"]
        tokens = [_token(entry) for entry in event.get("logprobs") or ()]
        if self._dialect.on_llama_server:
            self._check_scores(tokens, text)
        tokens = align(tokens, text) if tokens or not text else [Token(text)]
        self._count += len(tokens)
        if event["done"]:
            return self._last(tokens, event)
        piece = text.strip()
        self._repeats = self._repeats + 1 if piece == self._last_piece else 0
        self._last_piece = piece
        return Step(tokens)

    def _check_scores(self, tokens: list[Token], text: str) -> None:
        for token in tokens:
            if len(token.top) > 1 and token.top[1].logprob == 0:
                token.logprob = None
        if self.call.shows_logprobs and text != "".join([token.text for token in tokens]):
            raise unsupported(
                "logprobs",
                "This ollama backend uses speculative decoding, and gives no logprobs for drafted "
                "tokens. Leave out logprobs, or set the model's draft_num_predict to 0.",
            )

    def whole(self, reply: Any, headers: Mapping[bytes, bytes]) -> Step:
        step = self.event(reply)
        if not step.end:  # an unstreamed reply has `done: false` only if the model looped
            raise looping()
        return step

    def cut_off(self) -> GatewayError:
        return looping() if self._repeats >= _MOST_REPEATS else super().cut_off()

    def _last(self, tokens: list[Token], reply: Json) -> Step:
        cause = _CAUSES.get(reply["done_reason"])
        if cause is None:
            raise backend_error("gave up on the answer", "unknown done_reason")
        # The end token has no entry, and nor has a character that the limit cut.
        if (unseen := reply["eval_count"] - self._count) > 0:
            eos = self._dialect.facts.eos or "" if cause == "eos" else ""
            tokens.append(Token(eos, span=unseen, special=cause == "eos", shown=""))
        return Step(tokens, cause, reply["prompt_eval_count"])


def _token(entry: Json) -> Token:
    """The entry's `bytes` are not used, because for part of a character they spell U+FFFD."""
    top = [_token(one) for one in entry.get("top_logprobs") or ()]
    return Token(entry["token"], None, logprob(entry["logprob"]), top=top)

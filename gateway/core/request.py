"""What flows forward: one `Request` from any route, and a `BackendCall` for each generation."""

import hashlib
from collections.abc import Mapping, Sequence
from functools import cached_property
from operator import attrgetter
from typing import Any, Literal, Protocol

from msgspec import Struct, field
from msgspec.structs import replace

from gateway.core.ids import PromptIds
from gateway.core.messages import Image, Message, ToolResult

Json = dict[str, Any]

# Dividing logits by less than this overflows float16, and the backend then samples from NaN.
GREEDY_BELOW = 0.01
_MANY = 512  # messages, calls and results
_PARTS = attrgetter("parts")


class Format(Struct, frozen=True):
    """What the whole answer must be: a match of `regex`, or else JSON that fits `schema`."""

    regex: str | None = None
    schema: Json | None = None  # `json_object` is {"type": "object"}
    param: str = "response_format"  # the request field to name in errors
    description: str | None = None  # what a `json_schema` format says of itself, beside its schema


class Sampling(Struct, frozen=True):
    """Each default is OpenAI's, and leaves the model's distribution as it is."""

    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    typical_p: float = 1.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    seed: int | None = None
    logit_bias: Mapping[int, float] | None = None
    ignore_eos: bool = False
    min_tokens: int = 0  # no end token is chosen before so many
    cache_salt: str | None = None  # the engine's prefix cache is shared only within a salt

    @property
    def greedy(self) -> bool:
        return self.temperature < GREEDY_BELOW or self.top_p == 0 or self.top_k == 1

    def branch(self, choice: int, attempt: int) -> "Sampling":
        """The same values, with a repeatable seed of their own for another choice or attempt."""
        if self.seed is None or choice == attempt == 0:
            return self
        digest = hashlib.sha256(f"{self.seed}/{choice}/{attempt}".encode()).digest()
        return replace(self, seed=int.from_bytes(digest[:4]) >> 1)


class Tools(Struct, frozen=True):
    offered: list[Json]  # functions, all of which the prompt describes
    allowed: list[Json]  # those of them that may be called
    required: bool = False
    parallel: bool = True


class Chat(Struct, frozen=True, dict=True):
    messages: Sequence[Message]
    variables: Json = field(default_factory=dict)  # for the chat template
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    @cached_property
    def images(self) -> list[Image]:
        for message in self.messages:
            for part in message.parts:
                if type(part) is Image or (type(part) is ToolResult and part.content):
                    return [image for message in self.messages for image in message.images]
        return []  # the usual case, found without a call for each message

    @property
    def is_long(self) -> bool:
        """Rendering it may be slow even if its body is small: some templates are quadratic."""
        messages = self.messages
        return len(messages) > _MANY or sum(map(len, map(_PARTS, messages))) > _MANY


RawPrompt = str | list[int]


class Request(Struct, frozen=True):
    route: str
    payload: Json  # the body as it came, for the cache key alone
    input: Chat | tuple[RawPrompt, ...]
    may_template: bool = False  # the model's settings may make the raw prompt a user turn
    truncate: int | None = None  # keep only so many tokens from the end of a raw prompt
    suffix: str | None = None  # what follows the answer; the raw prompts are then text
    model: str | None = None
    stream: bool = False
    n: int = 1
    sampling: Json = field(default_factory=dict)  # only the `Sampling` values that were given
    max_tokens: int | None = None
    default_max_tokens: int | None = None  # the route's; None is the rest of the context
    stops: tuple[str, ...] = ()
    format: Format | None = None
    tools: Tools | None = None
    reasoning_effort: str | None = None
    logprobs: int | None = None  # alternatives per token; None when tokens are not wanted
    echo: bool = False
    prefill: Literal["no", "if_available", "required"] = "no"
    adapter: str | None = None
    user: str | None = None  # the caller's name for its end user, for the log
    ignored: tuple[str, ...] = ()  # fields that were accepted and have no effect

    @property
    def is_long(self) -> bool:
        if isinstance(self.input, Chat):
            return self.input.is_long
        return bool(self.suffix) and len(self.input) > 1  # each prompt gets a copy

    @property
    def images(self) -> list[Image]:
        return self.input.images if isinstance(self.input, Chat) else []

    @property
    def choices(self) -> int:
        return self.n if isinstance(self.input, Chat) else self.n * len(self.input)


class PlacedImage(Struct, frozen=True):
    """An image, and where the template's placeholder for it is in a prompt's text."""

    image: Image
    start: int
    end: int


class Prompt(Struct, frozen=True):
    """A prompt as one backend takes it: `ids` if it takes them, else `text`."""

    text: str
    ids: PromptIds | None = None
    tokens: int | None = None  # None when only the backend's reply will tell
    images: tuple[PlacedImage, ...] = ()

    @property
    def ids_or_text(self) -> object:
        """For a call's body."""
        return self.ids.as_json() if self.ids else self.text

    @property
    def characters(self) -> int:
        if not self.images:
            return len(self.text)
        return len(self.text) + sum([len(placed.image.base64) for placed in self.images])


class Spelling(Protocol):
    """The model's tokenizer, as far as a decoder needs it."""

    specials: dict[int, str]

    def bytes_of(self, id: int) -> bytes | None: ...


class BackendCall(Struct, frozen=True):
    prompt: Prompt
    sampling: Sampling
    max_tokens: int | None  # None only when the prompt's length or the context is unknown
    stream: bool = False
    stops: tuple[str, ...] = ()  # only saves the backend work: the gateway matches them itself
    constraint: Json | None = None  # the format, as the dialect's `constraint` wrote it
    top_logprobs: int = 0
    prefill: bool = False
    adapter: str | None = None
    stop_ids: tuple[int, ...] = ()  # like `stops`
    format: Format | None = None  # what `constraint` was written from
    written_for: object = None  # the backend's `Facts`, while `constraint` is all of `format`
    resumable: bool = True  # at any point, the answer so far could be sent back as a prompt
    logprobs: bool = True  # False when the caller wants none and `nan_check` is off
    shows_logprobs: bool = False  # the caller reads them, so a missing one is an error
    markers: tuple[str, ...] = ()  # the parser's, which the engine must not hide
    vocabulary: Spelling | None = None
    chat: Json | None = None  # the whole body, for a backend that renders the prompt itself

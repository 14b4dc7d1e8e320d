"""From messages or a raw prompt to exactly what the backend is sent, and its length."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

import orjson

from gateway.core.checkpoint import checkpoint
from gateway.core.errors import backend_error, invalid, prompt_too_long, unsupported
from gateway.core.ids import PromptIds
from gateway.core.memo import NO_MEMO, Memo
from gateway.core.request import Chat, Json, Prompt, RawPrompt, Tools
from gateway.raw.fitting.mentions import unveil, veil_mentions
from gateway.raw.fitting.turns import with_instruction
from gateway.raw.history import template_messages
from gateway.raw.model.guard import MARK, ZERO_WIDTH_SPACE, unmark
from gateway.raw.model.profile import Profile
from gateway.raw.model.sandbox import MOST_CHARACTERS, TooCostly
from gateway.raw.model.seams import BLOCK, Block, is_quick
from gateway.raw.model.template import TemplateInput
from gateway.raw.model.vocabulary import Vocabulary
from gateway.resources.threads import in_thread
from gateway.upstream.dialects.base import Dialect, Fetch

T = TypeVar("T")

_INLINE_IDS = 32 * 1024  # more are decoded off the event loop
# A text that is probably over the limit is counted in slices, so that it is refused early.
_SLICE = 128 * 1024
_CHARACTERS_PER_TOKEN = 8
_LONGEST_TOKEN = 256
_MOST_PARTS = 32_768  # texts, thoughts, calls and results in one chat
# A backend tokenizes a message that spells a special token in a call of its own.
_MOST_REMOTE_PARTS = 512


def render(
    profile: Profile, chat: Chat, tools: Tools | None, instruction: str = "", memo: Memo = NO_MEMO
) -> str:
    """`instruction` is added to the system's."""
    if profile.template is None or profile.tooling is None:
        raise invalid(
            "messages",
            "This model has no chat template. Use /v1/completions, or start the gateway with "
            "--tokenizer REPO_OR_DIR or --chat-template FILE.",
        )
    if chat.variables or chat.is_long:
        _refuse_if_costly(chat)
    protect, messages = profile.guard.protect, template_messages(chat.messages)
    if not profile.guard.is_clean(messages):
        messages = [_protected(profile, message) for message in messages]
    veil_mentions(messages, profile.tooling.family.thoughts)
    if instruction:
        messages = with_instruction(messages, protect(instruction))
    given = TemplateInput(
        messages,
        chat.variables and protect(chat.variables),
        chat.add_generation_prompt,
        chat.continue_final_message,
    )
    return unveil(profile.tooling.render(given, protect(tools.offered) if tools else (), memo))


def _protected(profile: Profile, message: Json) -> Json:
    safe: Json = profile.guard.protect(message)
    if safe is not message and message["role"] == "assistant":
        safe["content"] = profile.assistant_guard.protect(message["content"])
    return safe


def _refuse_if_costly(chat: Chat) -> None:
    """What can be told before the template runs. Its sandbox bounds the rest."""
    parts = sum(len(message.parts) or 1 for message in chat.messages)
    if parts > _MOST_PARTS:
        raise TooCostly(f"{parts} messages, calls and results, and the limit is {_MOST_PARTS}")
    # A template may write a variable, such as `eos_token`, in every turn.
    if (size := len(orjson.dumps(chat.variables))) * parts > MOST_CHARACTERS:
        raise invalid(
            "chat_template_kwargs",
            f"chat_template_kwargs: {size} bytes are too many beside {parts} messages. With so "
            f"many, send at most {MOST_CHARACTERS // parts}.",
        )


class Encoder:
    """Tokenizes here when the model's vocabulary is at hand, and else asks the backend."""

    def __init__(self, profile: Profile, memo: Memo = NO_MEMO) -> None:
        """With a `memo`, its prompts must be rendered chats."""
        self._profile = profile
        self._memo = memo
        self._tokenizing = profile.tokenizing
        self._vocabulary = profile.tokenizing.vocabulary
        self._ask_backend = profile.backends.ask

    async def prompt(self, source: RawPrompt, rendered: bool = False) -> Prompt:
        if not isinstance(source, str):
            return await self._from_ids(source)
        if not rendered:
            self._refuse_triggers(source)
        if len(source) > _SLICE:
            await self._refuse_if_huge(source)
        if self._profile.sends_ids:
            ids = await self._ids_with_bos(source, marked=rendered and MARK in source)
            return Prompt(unmark(source) if rendered else source, ids, len(ids))
        bos = self._tokenizing.bos
        text = source.removeprefix(bos)
        return await self._from_text(text if self._tokenizing.backend_adds_bos else bos + text)

    async def with_bos(self, text: str) -> list[int]:
        """The ids of the text, which start with one BOS if the model wants one."""
        opening, rest = self._opened(text)
        return opening + await self.encode(rest)

    async def _ids_with_bos(self, text: str, marked: bool) -> PromptIds:
        opening, rest = self._opened(text)
        ids = await self._ids(rest, marked)
        return PromptIds.joined([PromptIds.of(opening), ids]) if opening else ids

    def _opened(self, text: str) -> tuple[list[int], str]:
        """Ids, and a text to encode after them, which have one BOS between them."""
        bos = self._tokenizing.bos
        if self._vocabulary and not text.startswith(bos):
            # After BOS's spelling, SentencePiece would put no space before the first word.
            return self._vocabulary.encode(bos), text
        return [], bos + text.removeprefix(bos)

    async def truncated(self, text: str, keep: int) -> RawPrompt:
        """The text, or the ids of its end if it has more than `keep` tokens. BOS stays."""
        if not self._tokenizing.possible:
            message = "truncate needs a tokenizer. Start the gateway with --tokenizer REPO_OR_DIR."
            raise unsupported("truncate", message)
        bos = await self.encode(self._tokenizing.bos) if self._tokenizing.bos else []
        keep = max(1, min(keep, self._profile.max_input or keep) - len(bos))
        ids = await self.encode(text.removeprefix(self._tokenizing.bos)[-keep * _LONGEST_TOKEN :])
        return bos + ids[-keep:] if len(ids) > keep else text

    async def continued(self, prompt: Prompt, text: str, ids: Sequence[int] | None) -> Prompt:
        """The prompt followed by the answer so far. `ids` are the answer's, if all are known."""
        if prompt.ids is None:
            for trigger in self._profile.triggers:  # the model may have written an image's URL
                text = text.replace(trigger, trigger[0] + ZERO_WIDTH_SPACE + trigger[1:])
            return await self._from_text(prompt.text + text)
        answer = await self.plain(text, first=False) if ids is None else list(ids)
        joined = PromptIds.joined([prompt.ids, PromptIds.of(answer)])
        return Prompt(prompt.text + text, joined, len(joined))

    async def _from_text(self, text: str) -> Prompt:
        if not text:
            raise invalid("prompt", "The prompt is empty, and this backend needs some text.")
        if self._vocabulary:
            if blocks := await self._blocks(text):
                count = await self._profile.seams.count(blocks, self._memo)
            else:
                count = await _sized(text, self._vocabulary.count)
            return Prompt(text, None, count + self._tokenizing.added)
        if self._tokenizing.remote:
            ids = await self._ids(text, marked=False)
            return Prompt(text, None, len(ids) + self._tokenizing.backend_adds_bos)
        return Prompt(text)

    async def _from_ids(self, ids: list[int]) -> Prompt:
        limit = self._profile.max_input
        if limit and len(ids) > limit:
            raise prompt_too_long(len(ids), limit)
        can = self._profile.dialect.can
        if can.token_ids:
            if not (can.checks_ids or self._vocabulary):  # a wrong one could crash the engine
                raise unsupported(
                    "prompt",
                    "These token ids cannot be checked. Send text, or start the gateway with "
                    "--tokenizer REPO_OR_DIR.",
                )
            self._refuse_unknown(ids, "prompt")
            return Prompt("", PromptIds.of(ids), len(ids))
        text = await self.decode(ids, "prompt")
        self._refuse_triggers(text)
        if self._tokenizing.backend_adds_bos:
            text = text.removeprefix(self._tokenizing.bos)
        return await self._from_text(text)

    async def _blocks(self, text: str) -> list[Block]:
        if self._memo is NO_MEMO or len(text) <= BLOCK:
            return []
        return await self._profile.seams.cut(text, self._profile.guard, self.encode)

    async def _ids(self, text: str, marked: bool) -> PromptIds:
        if blocks := await self._blocks(text):
            encode = partial(self._new_ids, marked=marked)
            return await self._profile.seams.ids(blocks, self._memo, encode)
        return PromptIds.of(await self._new_ids(text, marked))

    async def _new_ids(self, text: str, marked: bool) -> list[int]:
        if not (marked and MARK in text):
            return await self.encode(text)
        if self._vocabulary:
            return await in_thread(self._marked_ids, self._vocabulary, text)
        parts = await _sized(text, lambda text: list(self._profile.guard.split(text)))
        if len(set(parts)) > _MOST_REMOTE_PARTS:
            raise invalid(
                "messages",
                "Too many messages spell a special token for the backend to tokenize each. Send "
                "fewer, or start the gateway with --tokenizer REPO_OR_DIR.",
            )
        ids: list[int] = []
        known: dict[tuple[str, bool], list[int]] = {}  # the text between turns repeats
        for part, plain in parts:
            if (part, plain) not in known:
                known[part, plain] = await (
                    self._remote(part, True) if plain else self.encode(part)
                )
            ids += known[part, plain]
            self._refuse_past_limit(len(ids))
        return ids

    def _marked_ids(self, vocabulary: Vocabulary, text: str) -> list[int]:
        ids: list[int] = []
        for part, plain in self._profile.guard.split(text):
            checkpoint()
            ids += vocabulary.encode_plain(part, not ids) if plain else vocabulary.encode(part)
            self._refuse_past_limit(len(ids))
        return ids

    def _refuse_past_limit(self, count: int) -> None:
        if (limit := self._profile.max_input) and count > limit:
            raise prompt_too_long(f"at least {count}", limit)

    async def encode(self, text: str) -> list[int]:
        """Special tokens are read from their spellings, and none is added."""
        if self._vocabulary:
            return await _sized(text, self._vocabulary.encode)
        return (await self._remote(text))[self._tokenizing.backend_adds_bos :]

    async def plain(self, text: str, first: bool) -> list[int]:
        if vocabulary := self._vocabulary:
            return await _sized(text, lambda text: vocabulary.encode_plain(text, first))
        return await self._remote(text, plain=True)

    async def decode(self, ids: list[int], param: str) -> str:
        if self._vocabulary:
            self._refuse_unknown(ids, param)
            return await _sized(ids, self._vocabulary.decode)
        text = await self._ask_backend(lambda dialect, fetch: dialect.detokenize(fetch, ids))
        if text is None:
            raise unsupported(
                param,
                "These token ids cannot be turned into text. Send text, or start the gateway "
                "with --tokenizer REPO_OR_DIR.",
            )
        return text

    async def _remote(self, text: str, plain: bool = False) -> list[int]:
        async def tokenize(dialect: Dialect, fetch: Fetch) -> list[int]:
            ids = await dialect.tokenize(fetch, text, plain)
            if ids is None:
                raise backend_error("could not tokenize the prompt")
            return ids

        return await self._ask_backend(tokenize)

    async def _refuse_if_huge(self, text: str) -> None:
        limit = self._profile.max_input
        if not limit or len(text) <= limit * _CHARACTERS_PER_TOKEN:
            return
        if self._tokenizing.possible:
            count = 0
            for start in range(0, len(text), _SLICE):
                # A cut can make a few tokens of one, and the marks in a prompt are not tokens.
                count += len(await self.encode(unmark(text[start : start + _SLICE]))) - 16
                self._refuse_past_limit(count)

    def _refuse_unknown(self, ids: list[int], param: str) -> None:
        if self._vocabulary and ids and max(ids) >= self._vocabulary.size:
            size = self._vocabulary.size
            raise invalid(param, f"Token id {max(ids)} is outside the vocabulary of {size} tokens.")

    def _refuse_triggers(self, text: str) -> None:
        for trigger in self._profile.triggers:
            if trigger in text:
                raise unsupported(
                    "prompt", f"Remove {trigger!r}: the backend would take it for an image."
                )


Sized = TypeVar("Sized", str, list[int])


async def _sized(value: Sized, work: Callable[[Sized], T]) -> T:
    if is_quick([value]) if isinstance(value, str) else len(value) <= _INLINE_IDS:
        return work(value)
    return await in_thread(work, value)

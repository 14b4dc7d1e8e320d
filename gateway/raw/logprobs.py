"""Logprobs. Harnesses slice those of a prompt by position, so they are exact or refused."""

import codecs
from collections.abc import Sequence

from gateway.core.checkpoint import checkpoint
from gateway.core.errors import GatewayError, nan_output, unsupported
from gateway.core.events import LOGPROB_FLOOR, Token
from gateway.core.request import BackendCall, RawPrompt
from gateway.raw.model.vocabulary import Vocabulary
from gateway.raw.prepared import Prepared

_LONGEST_TOKEN = 256  # in characters; a longer text stands for several
_NO_PREFILL = (
    "The backend returned no prompt logprobs. Start TGI with --enable-prefill-logprobs, or "
    "enable them on your engine."
)
_NO_ALTERNATIVES = "The backend gave no alternatives for prompt tokens. Send logprobs: 0 with echo."
_NO_TOKENIZER = (
    "Without the model's tokenizer the scored tokens cannot be matched to the prompt. Start the "
    "gateway with --tokenizer REPO_OR_DIR."
)
_OTHER_TOKENS = (
    "The backend scored other tokens than the prompt's. One that takes only text tokenizes it "
    "again: send text or the ids that /tokenize gives, or serve the model with vLLM or SGLang."
)


def scored_prompt(
    prepared: Prepared, call: BackendCall, index: int, prefill: Sequence[Token]
) -> Sequence[Token]:
    request, tokenizing = prepared.request, prepared.profile.tokenizing
    source = prepared.prompts[index // request.n]
    if problem := _problem(prepared, call, source, prefill):
        if request.prefill == "required":
            raise problem
        return ()
    if request.echo and isinstance(source, str) and not source.startswith(tokenizing.bos):
        prefill = prefill[1:]  # the caller did not write this BOS
    if tokenizing.vocabulary:
        _spell(prefill, tokenizing.vocabulary)
    for token in prefill:
        checkpoint()
        token.top = [one for one in token.top if one.logprob is not None][: request.logprobs]
    if prefill:
        prefill[0].logprob, prefill[0].top = None, ()
    return prefill


def _problem(
    prepared: Prepared, call: BackendCall, source: RawPrompt, prefill: Sequence[Token]
) -> GatewayError | None:
    request = prepared.request
    param = "echo" if request.echo else "decoder_input_details"
    if not prefill:
        return unsupported(param, _NO_PREFILL)
    if any(token.logprob is None for token in prefill[1:]):
        return nan_output()
    if request.echo and not prepared.profile.tokenizing.vocabulary:
        return unsupported(param, _NO_TOKENIZER)
    if not _same_tokens(prepared, call, source, [token.id for token in prefill]):
        return unsupported(param, _OTHER_TOKENS)
    # With no alternatives, every continuation would look greedy.
    if request.echo and request.logprobs and not all(token.top for token in prefill[1:]):
        return unsupported("logprobs", _NO_ALTERNATIVES)
    return None


def _same_tokens(
    prepared: Prepared, call: BackendCall, source: RawPrompt, ids: list[int | None]
) -> bool:
    tokenizing = prepared.profile.tokenizing
    if sent := (call.prompt.ids if isinstance(source, str) else source):
        return ids == list(sent)
    if (
        prepared.request.echo and tokenizing.vocabulary
    ):  # an appended end token would shift the slices
        return ids[tokenizing.backend_adds_bos :] == tokenizing.vocabulary.encode(call.prompt.text)
    return call.prompt.tokens in (None, len(ids))


def _spell(tokens: Sequence[Token], vocabulary: Vocabulary) -> None:
    """Backends decode each id alone, which breaks characters and can lose a leading space."""
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    for token in tokens:
        checkpoint()
        if token.id is not None:
            token.text = decoder.decode(vocabulary.bytes_of(token.id) or b"", token is tokens[-1])
        _spell_alternatives(token, vocabulary)


def _spell_alternatives(token: Token, vocabulary: Vocabulary) -> None:
    """Gives back the leading space that SentencePiece drops from an id that is decoded alone."""
    for one in token.top:
        if one.id is not None and vocabulary.bytes_of(one.id) == b" " + one.text.encode():
            one.text = " " + one.text


def describe(tokens: Sequence[Token], alternatives: int, vocabulary: Vocabulary | None) -> None:
    """Give parts of a character their true bytes, and no token more alternatives than asked."""
    for token in tokens:
        token.top = token.top[:alternatives]
        if vocabulary:
            _spell_alternatives(token, vocabulary)
        for one in (token, *token.top):
            if one.logprob is None:  # beside a finite logprob, a null is minus infinity
                one.logprob = LOGPROB_FLOOR
            if vocabulary:
                _add_id_and_bytes(one, vocabulary)


def _add_id_and_bytes(token: Token, vocabulary: Vocabulary) -> None:
    if (
        token.id is None
        and len(token.text) <= _LONGEST_TOKEN
        and len(ids := vocabulary.encode(token.text)) == 1
    ):
        token.id = ids[0]
    whole = token.text.isascii() and token.text
    if token.id is not None and token.utf8 is None and not whole:
        spelled = vocabulary.bytes_of(token.id)
        token.utf8 = None if spelled is None else list(spelled)

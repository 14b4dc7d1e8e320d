"""SentencePiece marks a text's first word with a space, which is no part of an answer."""

from gateway.core.events import Step
from gateway.core.request import BackendCall, Chat
from gateway.raw.model.profile import Profile
from gateway.raw.prepared import Prepared
from gateway.raw.prompt import Encoder


def starts_a_text(prepared: Prepared, call: BackendCall) -> bool:
    """Not if the answer continues one, or if a regex has decided every character."""
    chat = prepared.request.input
    if prepared.profile.encoder_decoder:
        return True
    if not isinstance(chat, Chat) or chat.continue_final_message:
        return False
    return call.format is None or call.format.regex is None


async def remove_word_mark(step: Step, profile: Profile) -> bool:
    """Returns whether this step has begun the text."""
    for token in step.tokens:
        if token.text and not token.special:
            is_indent = token.text.startswith("  ") and not profile.encoder_decoder
            if token.text[0] == " " and not is_indent and await _marks_first_word(profile):
                token.text, token.utf8 = token.text[1:], token.utf8 and token.utf8[1:]
                token.shown = None if token.text else ""
            return True
    return False


async def _marks_first_word(profile: Profile) -> bool:
    """Whether a word is the same tokens at the start of a text as after a space.

    A backend may have to be asked, so this waits until an answer does begin with a space.
    """
    habits = profile.word_marks
    if profile.encoder_decoder or not profile.tokenizing.possible:
        return profile.encoder_decoder or profile.dialect.facts.extra.get("word_marks", False)
    if habits.at_the_start is None:
        once, twice = [await Encoder(profile).encode(text) for text in ("a", "a a")]
        habits.at_the_start = bool(once) and twice == once * 2
    return habits.at_the_start

"""Tokens that are put together from remembered blocks equal those of the whole text."""

import random

import pytest

from gateway.core.memo import Memos, Topic
from gateway.raw.model.guard import MARK, Guard
from gateway.raw.model.seams import Seams
from gateway.raw.model.vocabulary import Vocabulary
from tests.support.weights import EMBEDDER, real_weights

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", EMBEDDER]
PIECES = ["word", " the", " ", "  ", "\n", "\n\n", "12", ".", "é", "日本", "<", "[", "|>", "🙂"]


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("is_remote", [False, True])
async def test_on_real_tokenizers(name, is_remote):
    vocabulary = Vocabulary(real_weights(name).tokenizer / "tokenizer.json")
    specials, chance = [*vocabulary.specials.values()], random.Random(0)
    seams, memo = Seams(None if is_remote else vocabulary), Memos(2**24).of("ann")
    text, read = "", []

    async def encode(piece):
        read.append(len(piece))
        return vocabulary.encode(piece)

    for _ in range(30):
        text += "".join(chance.choices(PIECES, k=chance.randint(0, 1500))) + chance.choice(specials)
        if blocks := await seams.cut(text, Guard(specials, MARK), encode):
            whole = vocabulary.encode(text)
            ids = await seams.ids(blocks, memo, encode)
            assert (list(ids), len(ids)) == (whole, len(whole))
            assert is_remote or await seams.count(blocks, memo) == len(whole)
    # The other writes [UNK] where no text has it, so its tokens cannot be divided among blocks.
    assert name == EMBEDDER or 0 < read[-1] < len(text) / 4


def test_memos_are_bounded_and_kept_apart():
    memos, topic = Memos(100_000), Topic()
    for number in range(1000):
        memos.of("ann").put(topic, f"{number:1000}", number)
    assert 90_000 < memos.held <= 100_000
    scopes = [("ann",), ("bob",), ("ann", "salt")]
    assert [memos.of(*scope).get(topic, f"{999:1000}") for scope in scopes] == [999, None, None]
    assert memos.of("ann").get(topic, f"{0:1000}") is None

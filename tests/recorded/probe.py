"""The probe model for scripted engines, so that they can be given a real engine's requests."""

import json
from itertools import pairwise

from tokenizers import Tokenizer

from tests.live import probe_model
from tests.live.probe_model import EOS, IDS, PIECES, POISON, SAYINGS, SPECIAL_TOKENS
from tests.support.backends.script import NAN, Token

_FOLLOWS = {one: then for line in SAYINGS for one, then in pairwise(line)}


def token(piece, logprob=-0.0005, top=()):
    utf8 = bytes.fromhex(piece[3:5]) if piece.startswith("<0x") else piece.replace("▁", " ")
    return Token(utf8, logprob, piece in SPECIAL_TOKENS, piece == EOS, top, IDS[piece])


def says(call):
    """A script: the model's greedy answer to a call."""
    piece = PIECES[call.prompt_ids[-1]]
    if piece == POISON:
        return [token(POISON, NAN)] * 40
    if biased := call.sampling.get("logit_bias"):
        return [token(PIECES[max(biased, key=biased.get)], -30, (token(EOS),))] * 40
    script = []
    while len(script) < 40:  # an engine that is told to may write on past the end
        piece = _FOLLOWS.get(piece, EOS)
        script.append(token(piece, top=(token(piece), token("}", -8))))
    return script


class Model:
    template = probe_model.TEMPLATE
    adds_bos = True

    def __init__(self):
        self._tokenizer = Tokenizer.from_str(json.dumps(probe_model.tokenizer())).compile()

    def encode(self, text, add_special=True, parse_special=True):
        options = {"add_special_tokens": add_special, "encode_special_tokens": not parse_special}
        return list(self._tokenizer.encode(text, **options).ids)

    def decode(self, ids):
        return self._tokenizer.decode(ids, skip_special_tokens=False)

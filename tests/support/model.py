"""A model's files without its weights: a small, real byte-level BPE tokenizer and a template."""

import json
import tempfile
from functools import cache
from pathlib import Path

from tokenizers import Tokenizer

END_OF_TEXT = "<|endoftext|>"
START_OF_TURN = "<|im_start|>"
END_OF_TURN = "<|im_end|>"
BOS = "<s>"
SECOND_END = "<|eot|>"  # an end token that only generation_config.json lists
FILENAME = "<filename>"  # special, but neither an end nor a turn marker
SPECIAL_TOKENS = [END_OF_TEXT, START_OF_TURN, END_OF_TURN, BOS, SECOND_END, FILENAME]

CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)

# Tokens beside the 256 bytes. The last makes "€" two tokens.
_WORDS = [b"user", b"system", b"assistant", b"Hello", b" world", b" cat", b" la", b"\xe2\x82"]


def chatml(*turns):
    """The prompt that `CHATML` makes of (role, text) pairs."""
    closed = "".join(f"{START_OF_TURN}{role}\n{text}{END_OF_TURN}\n" for role, text in turns)
    return f"{closed}{START_OF_TURN}assistant\n"


def _byte_symbols():
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    hidden = [byte for byte in range(256) if byte not in visible]
    return {byte: chr(byte) for byte in visible} | {b: chr(256 + i) for i, b in enumerate(hidden)}


_SYMBOLS = _byte_symbols()
_MERGED = list(dict.fromkeys(word[:end] for word in _WORDS for end in range(2, len(word) + 1)))
VOCABULARY = [*map(str.encode, SPECIAL_TOKENS), *(bytes([byte]) for byte in range(256)), *_MERGED]
TOKEN_IDS = {piece: index for index, piece in enumerate(VOCABULARY)}


def _spell(piece):
    return "".join(_SYMBOLS[byte] for byte in piece)


def _tokenizer_json(adds_bos):
    byte_level = {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": True,
        "use_regex": True,
    }
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    bos = {"SpecialToken": {"id": BOS, "type_id": 0}}
    with_bos = {
        "type": "TemplateProcessing",
        "single": [bos, first],
        "pair": [bos, first, second],
        "special_tokens": {BOS: {"id": BOS, "ids": [TOKEN_IDS[BOS.encode()]], "tokens": [BOS]}},
    }
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": index, "content": text, "special": True, **flags}
            for index, text in enumerate(SPECIAL_TOKENS)
        ],
        "normalizer": None,
        "pre_tokenizer": byte_level,
        "post_processor": with_bos if adds_bos else None,
        "decoder": byte_level,
        "model": {
            "type": "BPE",
            "vocab": {_spell(piece): index for piece, index in TOKEN_IDS.items()},
            "merges": [[_spell(piece[:-1]), _spell(piece[-1:])] for piece in _MERGED],
        },
    }


class TinyModel:
    def __init__(self, template=CHATML, adds_bos=False):
        self.template = template
        self.adds_bos = adds_bos
        self._temporary = tempfile.TemporaryDirectory(prefix="tiny-model-")
        self.folder = Path(self._temporary.name)
        config = {"bos_token": BOS, "eos_token": END_OF_TURN, "add_bos_token": adds_bos}
        ends = [TOKEN_IDS[text.encode()] for text in (END_OF_TURN, SECOND_END)]
        files = {
            "tokenizer.json": _tokenizer_json(adds_bos),
            "tokenizer_config.json": config | ({"chat_template": template} if template else {}),
            "generation_config.json": {"eos_token_id": ends},
        }
        for name, content in files.items():
            (self.folder / name).write_text(json.dumps(content))
        self._tokenizer = Tokenizer.from_file(str(self.folder / "tokenizer.json")).compile()

    def encode(self, text, add_special=True, parse_special=True):
        options = {"add_special_tokens": add_special, "encode_special_tokens": not parse_special}
        return list(self._tokenizer.encode(text, **options).ids)

    def decode(self, ids):
        return b"".join(VOCABULARY[index] for index in ids).decode(errors="replace")


@cache
def tiny_model(template=CHATML, adds_bos=False):
    """Shared, so that its folder lasts as long as the test run."""
    return TinyModel(template, adds_bos)

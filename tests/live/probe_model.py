"""A tiny Llama with weights set by a table, so that a real engine says what a test needs.

Each token alone decides the next one. The tokenizer is of SentencePiece's kind: it adds a BOS,
marks words with "▁", and spells unknown characters in bytes. To write the model's folder:

    python -m tests.live.probe_model FOLDER/gateway-probe
"""

import json
import struct
import sys
from itertools import pairwise
from pathlib import Path

import numpy as np

NAME = "gateway-probe"
CONTEXT = 4096
WIDTH = 512  # one dimension for each token
UNKNOWN, BOS, EOS = SPECIAL_TOKENS = ("<unk>", "<s>", "</s>")
POISON = "▁poison"  # its embedding is NaN, and so is all that follows it
# Thirteen tokens, so that the 1,024th token of a repetition ends inside a character.
CHINESE = "春天的花。"

TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{% if message.role == 'assistant' %}{{ message.content + eos_token }}"
    "{% else %}{{ '[INST] ' + message.content + ' [/INST]' }}{% endif %}"
    "{% endfor %}"
)


def in_bytes(text):
    return [f"<0x{byte:02X}>" for byte in text.encode()]


# What the model writes after the first token of each line. After any other token, it ends.
SAYINGS = [
    ["]", "▁Good", "▁day", "."],
    ["▁count", "▁one", "▁two", "▁three", "▁four", "▁five"],
    ["▁dice", *in_bytes("🎲"), "▁ok"],
    ["▁broken", "a", *in_bytes("\ufffd")],
    ["▁leak", "▁left", BOS, "▁right"],
    ["。", *in_bytes(CHINESE[:-1]), "。"],
    ['"', "all:", "\\n", "\\t", "make", '"'],
    [*in_bytes('"'), "all:"],  # under a grammar, an engine may choose either spelling
]
# The first choice gets a logit of 30. These come next, whatever went before.
RUNNERS_UP = {"}": 22, "▁other": 21, "▁word": 20}

_WORDS = [
    piece
    for piece in dict.fromkeys([*(one for line in SAYINGS for one in line), *RUNNERS_UP, POISON])
    if not piece.startswith("<")
]
_MERGED = list(dict.fromkeys(word[:end] for word in _WORDS for end in range(2, len(word) + 1)))
PIECES = [
    *SPECIAL_TOKENS,
    *(f"<0x{byte:02X}>" for byte in range(256)),
    *("▁", "。", *map(chr, range(33, 127))),
    *_MERGED,
]
IDS = {piece: id for id, piece in enumerate(PIECES)}


def tokenizer():
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    bos = {"SpecialToken": {"id": BOS, "type_id": 0}}
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": IDS[text], "content": text, "special": True, **flags} for text in SPECIAL_TOKENS
        ],
        "normalizer": None,
        "pre_tokenizer": {
            "type": "Metaspace",
            "replacement": "▁",
            "prepend_scheme": "first",
            "split": False,
        },
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [bos, first],
            "pair": [bos, first, bos, second],
            "special_tokens": {BOS: {"id": BOS, "ids": [IDS[BOS]], "tokens": [BOS]}},
        },
        "decoder": {
            "type": "Sequence",
            "decoders": [
                {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
                {"type": "ByteFallback"},
                {"type": "Fuse"},
                {"type": "Strip", "content": " ", "start": 1, "stop": 0},
            ],
        },
        "model": {
            "type": "BPE",
            "unk_token": UNKNOWN,
            "fuse_unk": True,
            "byte_fallback": True,
            "vocab": IDS,
            "merges": [f"{piece[:-1]} {piece[-1]}" for piece in _MERGED],
        },
    }


def weights():
    """Attention and the MLP add nothing, so the output layer is a table of what follows what."""
    follows = {one: then for line in SAYINGS for one, then in pairwise(line)}
    logits = np.zeros((len(PIECES), WIDTH))
    for piece, logit in RUNNERS_UP.items():
        logits[IDS[piece]] = logit
    for piece, id in IDS.items():
        logits[IDS[follows.get(piece, EOS)], id] = 30
    embeddings = np.eye(len(PIECES), WIDTH)
    embeddings[IDS[POISON]] = np.nan
    layer = {
        "input_layernorm": np.ones(WIDTH),
        "post_attention_layernorm": np.ones(WIDTH),
        **{f"self_attn.{name}_proj": np.zeros((64, WIDTH)) for name in "qkv"},
        "self_attn.o_proj": np.zeros((WIDTH, 64)),
        **{f"mlp.{name}_proj": np.zeros((64, WIDTH)) for name in ("gate", "up")},
        "mlp.down_proj": np.zeros((WIDTH, 64)),
    }
    return {
        "model.embed_tokens.weight": embeddings,
        **{f"model.layers.0.{name}.weight": tensor for name, tensor in layer.items()},
        "model.norm.weight": np.full(WIDTH, WIDTH**-0.5),  # undoes the norm's scaling
        "lm_head.weight": logits,
    }


def _safetensors(tensors):
    index, data = {"__metadata__": {"format": "pt"}}, b""
    for name, tensor in tensors.items():
        content = tensor.astype("<f4").tobytes()
        offsets = [len(data), len(data) + len(content)]
        index[name] = {"dtype": "F32", "shape": tensor.shape, "data_offsets": offsets}
        data += content
    head = json.dumps(index).encode()
    head += b" " * (-len(head) % 8)
    return struct.pack("<Q", len(head)) + head + data


def write(folder):
    ends = {"bos_token_id": IDS[BOS], "eos_token_id": IDS[EOS]}
    files = {
        "config.json": {
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            "vocab_size": len(PIECES),
            "hidden_size": WIDTH,
            "intermediate_size": 64,
            "num_hidden_layers": 1,
            "num_attention_heads": 1,
            "num_key_value_heads": 1,
            "head_dim": 64,
            "hidden_act": "silu",
            "max_position_embeddings": CONTEXT,
            "rms_norm_eps": 1e-9,
            "rope_theta": 10000.0,
            "tie_word_embeddings": False,
            "torch_dtype": "float32",
            **ends,
        },
        "generation_config.json": ends,
        "tokenizer.json": tokenizer(),
        "tokenizer_config.json": {
            "tokenizer_class": "LlamaTokenizerFast",
            "legacy": False,
            "add_bos_token": True,
            "add_eos_token": False,
            "bos_token": BOS,
            "eos_token": EOS,
            "unk_token": UNKNOWN,
            "clean_up_tokenization_spaces": False,
            "model_max_length": CONTEXT,
            "chat_template": TEMPLATE,
        },
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    (folder / "model.safetensors").write_bytes(_safetensors(weights()))
    return folder


if __name__ == "__main__":
    write(Path(sys.argv[1]))

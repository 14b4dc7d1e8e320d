"""Writes a BERT-style embedding model or reranker as a GGUF file."""

from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from gateway.local.description import Unconvertible, read
from gateway.local.encoder import HEAD_FILE, Encoder, first_position
from gateway.local.tensors import Tensor, as_it_is, stored_tensors, unknown_tensor, write_file

_WORDS, _TYPES, _POSITIONS = "token_embd.weight", "token_types.weight", "position_embd.weight"
_HEAD = {
    **dict.fromkeys(("pooler.dense", "classifier.dense"), "cls"),
    **dict.fromkeys(("classifier", "classifier.out_proj"), "cls.output"),
}
_BUFFERS = ("embeddings.position_ids", "embeddings.token_type_ids")
_TRAINING_HEADS = ("cls.", "lm_head.")
_OLD_NAMES = {"gamma": "weight", "beta": "bias"}
_TENSORS_PER_LAYER, _OUTER_TENSORS, _HEAD_TENSORS = 16, 5, 4
_WORD_MARK = "▁"
_ROLES = {
    "[CLS]": ("bos", "cls"),
    "[SEP]": ("eos", "seperator"),  # as the format spells it
    "[UNK]": ("unknown",),
    "[PAD]": ("padding",),
    "[MASK]": ("mask",),
}


def write_encoder(folder: Path, encoder: Encoder, target: Path) -> None:
    config = read(folder, "config.json")
    tensors = _tensors(folder, config["num_hidden_layers"], encoder.reranks)
    start, positions = first_position(config), tensors[_POSITIONS]
    tensors[_POSITIONS] = Tensor(
        (encoder.length, config["hidden_size"]),
        lambda: positions.load()[start : start + encoder.length],
        precise=True,
    )
    tensors[_TYPES] = replace(tensors[_TYPES], precise=True)
    if encoder.second_type:
        tensors[_WORDS] = _for_both_types(tensors[_WORDS], tensors[_TYPES])
    if encoder.reranks:
        head: dict[str, Any] = {
            name: one.load().astype(np.float32)
            for name, one in tensors.items()
            if name.startswith("cls.")
        }
        np.savez(target.with_name(HEAD_FILE), **head)
    with closing(gguf.GGUFWriter(target, "bert")) as writer:
        _add_shape(writer, config, encoder)
        _add_vocabulary(writer, read(folder, "tokenizer.json"), tensors[_WORDS].shape[0])
        writer.add_token_type_count(tensors[_TYPES].shape[0])
        write_file(writer, tensors)


def _for_both_types(words: Tensor, types: Tensor) -> Tensor:
    """llama.cpp gives every token the first type, but a pair's second text has the second.

    A token's and a type's embeddings are only ever added up. So each token gets a twin, whose
    embedding is larger by the difference between the types.
    """

    def load() -> Any:
        first, kinds = words.load().astype(np.float32), types.load().astype(np.float32)
        return np.concatenate([first, first + (kinds[1] - kinds[0])])

    return Tensor((2 * words.shape[0], words.shape[1]), load)


def _tensors(folder: Path, layers: int, reranks: bool) -> dict[str, Tensor]:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, layers)
    tensors = {}
    for name, stored in stored_tensors(folder):
        bare = name.removeprefix("bert.").removeprefix("roberta.")
        layer, _, kind = bare.rpartition(".")
        if bare in _BUFFERS or bare.startswith(_TRAINING_HEADS) or (layer in _HEAD and not reranks):
            continue
        if not (renamed := _HEAD.get(layer) or names.get_name(layer)):
            raise unknown_tensor(name, stored)
        tensors[f"{renamed}.{_OLD_NAMES.get(kind, kind)}"] = as_it_is(name, stored)
    if len(tensors) != _TENSORS_PER_LAYER * layers + _OUTER_TENSORS + _HEAD_TENSORS * reranks:
        raise Unconvertible("its model*.safetensors files are missing or incomplete")
    return tensors


def _add_shape(writer: gguf.GGUFWriter, config: dict[str, Any], encoder: Encoder) -> None:
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_context_length(encoder.length)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_layer_norm_eps(config.get("layer_norm_eps", 1e-12))
    writer.add_causal_attention(False)
    writer.add_pooling_type(
        gguf.PoolingType["RANK" if encoder.reranks else encoder.pooling.upper()]
    )


def _add_vocabulary(writer: gguf.GGUFWriter, tokenizer: dict[str, Any], size: int) -> None:
    """The engine is sent ids. WordPiece is written too, so that other tools can use the file."""
    model = tokenizer["model"]
    tokens = {index: (f"[PAD{index}]", gguf.TokenType.UNUSED) for index in range(size)}
    if model.get("type") == "WordPiece":
        for text, index in model["vocab"].items():
            # llama.cpp marks the pieces that begin a word, and WordPiece those that do not.
            piece = text[2:] if text.startswith("##") and text[2:] else _WORD_MARK + text
            tokens[index] = piece, gguf.TokenType.NORMAL
        for added in tokenizer.get("added_tokens", []):
            tokens[added["id"]] = added["content"], gguf.TokenType.CONTROL
            for role in _ROLES.get(added["content"], ()):
                writer.add_uint32(f"tokenizer.ggml.{role}_token_id", added["id"])
        writer.add_add_bos_token(True)
        writer.add_add_eos_token(True)
    writer.add_tokenizer_model("bert")
    writer.add_token_list([tokens[index][0] for index in range(size)])
    writer.add_token_types([tokens[index][1] for index in range(size)])

"""The probe model as a GGUF file, for llama.cpp and Ollama.

python -m tests.live.probe_gguf FOLDER/gateway-probe.gguf
"""

import sys
from pathlib import Path

import gguf
import numpy as np

from tests.live import probe_model
from tests.live.probe_model import BOS, EOS, IDS, PIECES, UNKNOWN, WIDTH


def write(path, respelled=None, controls=()):
    """`respelled` gives some pieces another text, and `controls` are further control tokens."""
    pieces = [(respelled or {}).get(piece, piece) for piece in PIECES]
    writer = gguf.GGUFWriter(path, "llama")
    _add_shape(writer)
    _add_vocabulary(writer, pieces, {BOS, EOS, *controls})
    writer.add_chat_template(probe_model.TEMPLATE)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 1)
    for name, tensor in probe_model.weights().items():
        writer.add_tensor(names.get_name(name, (".weight",)), tensor.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _add_shape(writer):
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    writer.add_vocab_size(len(PIECES))
    writer.add_context_length(probe_model.CONTEXT)
    writer.add_block_count(1)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(64)
    writer.add_head_count(1)
    writer.add_head_count_kv(1)
    writer.add_key_length(64)
    writer.add_value_length(64)
    writer.add_rope_dimension_count(64)
    writer.add_layer_norm_rms_eps(1e-9)


def _add_vocabulary(writer, pieces, controls):
    def kind(piece):
        if piece == UNKNOWN:
            return gguf.TokenType.UNKNOWN
        if piece in controls:
            return gguf.TokenType.CONTROL
        return gguf.TokenType.BYTE if piece.startswith("<0x") else gguf.TokenType.NORMAL

    writer.add_tokenizer_model("llama")
    writer.add_token_list(pieces)
    writer.add_token_types([kind(piece) for piece in pieces])
    writer.add_token_scores([-float(id) for id in range(len(pieces))])  # earlier merges win
    writer.add_unk_token_id(IDS[UNKNOWN])
    writer.add_bos_token_id(IDS[BOS])
    writer.add_eos_token_id(IDS[EOS])
    writer.add_add_bos_token(True)


if __name__ == "__main__":
    write(Path(sys.argv[1]))

"""The real embedding model and reranker, changed so that the word "poison" gives real NaN.

    python -m tests.live.poisoned FOLDER

writes the folders `embedder` and `reranker` there, and a GGUF file of each.
"""

import json
import shutil
import struct
import sys
from pathlib import Path

from gateway.local.convert import convert
from tests.support.weights import EMBEDDER, RERANKER, real_weights

POISON = "poison"
SOURCES = {"embedder": EMBEDDER, "reranker": RERANKER}


def write(parent, kind):
    """Gives the GGUF file."""
    folder = shutil.copytree(real_weights(SOURCES[kind]).tokenizer, parent / kind)
    id = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"][POISON]
    with (folder / "model.safetensors").open("r+b") as file:
        (size,) = struct.unpack("<Q", file.read(8))
        header = json.loads(file.read(size))
        (words,) = (one for name, one in header.items() if "word_embeddings" in name)
        assert words["dtype"] == "F32"
        file.seek(words["data_offsets"][0] + 4 * id * words["shape"][1], 1)
        file.write(struct.pack("<f", float("nan")))
    convert(folder, parent / f"{kind}.gguf")
    return parent / f"{kind}.gguf"


if __name__ == "__main__":
    for kind in SOURCES:
        print(write(Path(sys.argv[1]), kind))

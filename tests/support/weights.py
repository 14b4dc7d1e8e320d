"""Real small models, downloaded and converted as `--local` does it."""

from gateway.core.errors import SetupError
from gateway.local.weights import find_model
from tests.support.programs import unavailable

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"


def real_weights(name):
    """The result has `gguf`, the file, and `tokenizer`, the folder with the model's other files."""
    try:
        return find_model(name)
    except SetupError as error:
        # Only a failed download is the machine's fault. A failed conversion is a bug.
        if "cannot be converted" in str(error):
            raise
        unavailable(f"the real model is not available: {error}")

"""One backend per file, its quirks noted with the version that showed them. No I/O."""

from gateway.dialects.base import Dialect
from gateway.dialects.llamacpp import LlamaCpp
from gateway.dialects.ollama import Ollama
from gateway.dialects.sglang import SGLang
from gateway.dialects.tgi import Tgi
from gateway.dialects.vllm import Vllm

# In the order of detection.
DIALECTS: dict[str, type[Dialect]] = {
    dialect.name: dialect for dialect in (Tgi, LlamaCpp, Vllm, SGLang, Ollama)
}

"""One backend per file, its quirks noted with the version that showed them. No I/O."""

from gateway.upstream.dialects.base import Dialect
from gateway.upstream.dialects.llamacpp import LlamaCpp
from gateway.upstream.dialects.ollama import Ollama
from gateway.upstream.dialects.openai import OpenAi
from gateway.upstream.dialects.sglang import SGLang
from gateway.upstream.dialects.tei import Tei
from gateway.upstream.dialects.tgi import Tgi
from gateway.upstream.dialects.vllm import Vllm

# The engines that generate.
DIALECTS: dict[str, type[Dialect]] = {
    dialect.name: dialect for dialect in (Tgi, LlamaCpp, Vllm, SGLang, Ollama)
}
# All engines, in the order of detection.
DETECTED: dict[str, type[Dialect]] = DIALECTS | {Tei.name: Tei}
# All that the setting `dialect` may name.
NAMED: dict[str, type[Dialect]] = DETECTED | {OpenAi.name: OpenAi}

"""One backend per file, its quirks noted with the version that showed them. No I/O."""

from gateway.dialects.base import Dialect
from gateway.dialects.llamacpp import LlamaCpp
from gateway.dialects.tgi import Tgi

# In the order of detection.
DIALECTS: dict[str, type[Dialect]] = {dialect.name: dialect for dialect in (Tgi, LlamaCpp)}

"""How long a backend asks to be left alone."""

import math
from collections.abc import Mapping
from datetime import UTC
from email.utils import parsedate_to_datetime
from time import time

_LONGEST = 86400


def asked_wait(headers: Mapping[bytes, bytes]) -> int | None:
    """In whole seconds. Hosted services also give fractions, dates and milliseconds."""
    wait = headers.get(b"retry-after", b"").strip()
    try:
        if not wait:
            seconds = float(headers.get(b"retry-after-ms", b"")) / 1000
        elif wait[:1].isdigit():
            seconds = float(wait)
        else:
            date = parsedate_to_datetime(wait.decode())
            seconds = date.replace(tzinfo=date.tzinfo or UTC).timestamp() - time()
        return math.ceil(min(max(seconds, 0), _LONGEST))
    except (ValueError, OverflowError):
        return None

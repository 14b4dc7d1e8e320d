"""Joins the files in page/ into one document, which then works below any path prefix."""

import base64
import hashlib
import re
from functools import cache
from importlib.resources import files

_REFERENCE = re.compile(r'<link rel="stylesheet" href="(.+?)">|<script src="(.+?)"></script>')
_POLICY = (
    "default-src 'none'",
    "connect-src 'self'",
    "img-src data:",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",
)


@cache
def document() -> tuple[bytes, bytes]:
    """The page, and a policy under which only its own style and scripts can run."""
    hashes: dict[str, list[str]] = {"style": [], "script": []}

    def inline(reference: re.Match[str]) -> str:
        style, script = reference.groups()
        tag, source = "style" if style else "script", _read(style or script)
        digest = base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()
        hashes[tag].append(f"'sha256-{digest}'")
        return f"<{tag}>{source}</{tag}>"

    html = _REFERENCE.sub(inline, _read("index.html"))
    allowed = [f"{tag}-src {' '.join(own)}" for tag, own in hashes.items()]
    return html.encode(), "; ".join([*_POLICY, *allowed]).encode()


def _read(name: str) -> str:
    return (files("gateway.api.playground") / "page" / name).read_text(encoding="utf-8")

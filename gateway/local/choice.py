"""Picks one model out of a list of GGUF file names."""

import re
from collections.abc import Sequence
from pathlib import PurePosixPath

from gateway.core.errors import SetupError

# Best first for a laptop: about 4 bits a weight, then larger, then unquantised.
_PREFERRED = ("Q4_K_M", "Q4_K_S", "Q4_0", "Q5_K_M", "Q5_K_S", "Q6_K", "Q8_0", "F16", "BF16")
_PART = re.compile(r"-\d{5}-of-(\d{5})(?=\.gguf$)")
# Image encoders and calibration data are GGUF files too.
_NOT_A_MODEL = re.compile(r"mmproj|imatrix\.gguf$", re.IGNORECASE)
_LISTED = 12


def is_gguf(file: str) -> bool:
    return file.lower().endswith(".gguf")


def parts(file: str) -> list[str]:
    """Every file of the model that this file belongs to, in order."""
    split = _PART.search(file)
    if not split:
        return [file]
    numbers = range(1, max(int(split[1]), 1) + 1)
    return [_PART.sub(f"-{number:05}-of-{split[1]}", file) for number in numbers]


def stem(file: str) -> str:
    return PurePosixPath(_PART.sub("", file)).stem


def choose(source: str, files: Sequence[str], wanted: str | None) -> str:
    """The model's first file. `wanted` is a file name, a quantisation, or nothing."""
    models = sorted(
        {parts(file)[0] for file in files if is_gguf(file) and not _NOT_A_MODEL.search(file)}
    )
    if not models:
        raise SetupError(f"{source!r} has no GGUF model. Name a repository or a file that is one.")
    if wanted is None:
        preferred = (_quantised(models, kind) for kind in _PREFERRED)
        matches = next(filter(None, preferred), models)
    elif is_gguf(wanted):
        matches = [model for model in models if wanted in parts(model)]
    else:
        matches = _quantised(models, wanted)
    if len(matches) == 1:
        return matches[0]
    problem = "has several models" if matches else f"has no {wanted!r}"
    options = matches or models
    listed = ", ".join(options[:_LISTED]) + (", ..." if len(options) > _LISTED else "")
    raise SetupError(f"{source!r} {problem}. Add a slash and one of these to its name: {listed}")


def _quantised(models: Sequence[str], kind: str) -> list[str]:
    # Whole words only: F16 is not BF16, and Q6_K is not Q6_K_L.
    word = re.compile(rf"(?<![a-z0-9]){re.escape(kind)}(?!\w)", re.IGNORECASE)
    return [model for model in models if word.search(model)]

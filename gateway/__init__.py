"""An OpenAI-compatible gateway over raw generation backends."""

from collections.abc import Mapping
from os import PathLike
from typing import TYPE_CHECKING, Any

from gateway.core.version import __version__ as __version__

if TYPE_CHECKING:
    from starlette.types import ASGIApp

__all__ = ["create_app"]


def create_app(config: str | PathLike[str] | Mapping[str, Any]) -> "ASGIApp":
    """The gateway as an ASGI app. `config` is a settings file's path, or its content."""
    from gateway.embedding import EmbeddedGateway  # here, so that importing the package is quick

    return EmbeddedGateway(config)

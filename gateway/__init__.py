"""An OpenAI-compatible gateway over raw generation backends."""

__version__ = "0.1.0"

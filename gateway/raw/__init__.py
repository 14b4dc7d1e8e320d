"""The `Generator` that owns the prompt, and calls an engine's raw generation route."""

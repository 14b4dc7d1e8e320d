"""The stages between a request and its answer. They know a model only as a `Generator`."""

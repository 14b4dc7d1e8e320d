"""The stages between a request and its answer. Each wraps a stream of events."""

"""The `Generator` for `dialect: openai`: a backend that has only a chat route."""

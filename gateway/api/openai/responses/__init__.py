"""OpenAI's Responses API, and the Open Responses specification of it."""

"""OpenAI's wire formats: chat, completions and Responses."""

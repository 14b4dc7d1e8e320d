"""Images on raw routes: their place in a prompt, and the prompt that a backend is sent."""

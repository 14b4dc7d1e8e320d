"""Images in a request: reading them, their limits, and the check that they are whole."""

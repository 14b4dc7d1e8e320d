"""From raw tokens to clean text. No I/O."""

"""Raw tokens to a clean, checked answer. No I/O."""

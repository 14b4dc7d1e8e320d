"""Settings: what they are, and how flags, variables and the file combine."""

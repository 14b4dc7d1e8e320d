"""The commands that show what a backend and the gateway do: `doctor` and `explain`."""

"""The gateway under faults and load: `python -m benchmarks.fleet --help`."""

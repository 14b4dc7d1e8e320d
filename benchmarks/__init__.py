"""Benchmarks over real processes on loopback. They read CPU and memory as Linux reports them."""

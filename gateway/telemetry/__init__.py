"""What the gateway says of its work: metrics and log lines."""

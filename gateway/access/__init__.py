"""Who may call, how much, and when: keys, rate limits and the queue."""

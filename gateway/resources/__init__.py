"""What all requests share in one process: its threads and its memory."""

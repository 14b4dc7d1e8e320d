"""The cache key, the stored form of an answer, and the stores."""

"""The path of embeddings and rerank: fallback, cache, queue and places, without a stream."""

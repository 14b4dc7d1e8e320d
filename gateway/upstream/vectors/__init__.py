"""Embeddings and rerank on a model's replicas: each engine's routes, and the calls to them."""

"""Embeddings and reranking: from texts to tensors, and from outputs to answers."""

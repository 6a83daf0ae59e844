"""Queues, batches, contexts and the lanes that run them."""

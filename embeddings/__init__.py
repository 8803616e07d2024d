"""Embedding tables, sharded over the ranks."""

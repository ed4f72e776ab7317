"""Batched, compiled generation with an exact KV cache."""

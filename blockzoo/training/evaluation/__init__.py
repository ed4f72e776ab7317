"""Held-out loss, and the quality of a model's answers."""

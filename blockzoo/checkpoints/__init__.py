"""Hugging Face folders to NNX models, and back."""

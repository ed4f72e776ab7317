"""Architectures, and the layers that they share. Importing a family's module registers it."""

from blockzoo.models import llama3

__all__ = ["llama3"]

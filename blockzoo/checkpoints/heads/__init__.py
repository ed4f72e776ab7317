"""Draft heads on disk."""

"""Objectives that train a draft head for a frozen base."""

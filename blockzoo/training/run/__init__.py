"""A run's folder: its record, its log, and resuming it."""

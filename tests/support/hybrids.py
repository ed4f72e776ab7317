"""The settings of tiny checkpoints with recurrent layers."""

CASES = {}

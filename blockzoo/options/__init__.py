"""Every setting that a user can pass, in small groups. A field is both a keyword argument and a flag.

Nothing here imports JAX, so `--help` is quick.
"""

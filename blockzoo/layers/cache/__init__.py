"""Caches of attention's keys and values, and of what recurrent layers keep.

A pass asks its cache which slots the keys stand for (`keys`), gives each layer its part (`layer`), and collects the
parts again (`after`). A layer's *states* are what its attention stores for each slot, [batch, heads, slots, size]:
usually a key and a value. Caches are immutable pytrees, so they pass through `jit` and loops.
"""

"""The NNX modules that model families are built from."""

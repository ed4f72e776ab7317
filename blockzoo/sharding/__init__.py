"""Which device holds which part of an array: meshes, parameter rules and several hosts."""

"""Native kernels for decoding on a CPU. Installing compiles the C++ files here, as `hatch_build.py` says."""

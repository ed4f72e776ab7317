"""The decoding algorithms. Each has a state, a prefill and a step."""

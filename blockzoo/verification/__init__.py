"""Checks that a user can run: contract conformance, and parity with `transformers`."""

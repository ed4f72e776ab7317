"""PEFT adapters: read, merge and write them."""

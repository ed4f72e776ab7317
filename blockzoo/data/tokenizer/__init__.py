"""A checkpoint's tokenizer, read without `transformers`."""

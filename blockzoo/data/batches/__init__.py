"""From encoded examples to packed batches with masks."""

"""From logits to tokens, and what is recorded about them."""

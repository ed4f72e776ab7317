"""A model's tensors: their names and shapes, and how files hold them."""

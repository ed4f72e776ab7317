"""Small sets of trained weights on top of a frozen model."""

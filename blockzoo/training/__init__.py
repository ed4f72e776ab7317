"""The objective, the step, the loop and evaluation."""

"""Write a Hugging Face folder that other engines read."""

"""What a block-diffusion model promises: which output predicts a token, what is masked, and the attention mask."""

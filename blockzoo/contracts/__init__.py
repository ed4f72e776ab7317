"""What a block-diffusion model promises: where a token is read, what is masked, and who sees whom."""

"""Our objective in other trainers: Tunix and Linen."""

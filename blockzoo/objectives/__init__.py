"""What a run trains for. Each objective is one file, and one entry in `registry`."""

"""The engine. A step is schedule (`scheduler`), run (`runner`) and post-process (`job`)."""

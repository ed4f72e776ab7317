"""Chat templates: render a chat, and find its answers among the tokens."""

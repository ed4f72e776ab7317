"""From an answer's text to its reasoning, content and tool calls, and the grammars that keep an answer in that form."""

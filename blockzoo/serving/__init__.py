"""An OpenAI-compatible server around the engine. It needs the extra `serve`."""

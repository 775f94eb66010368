"""Talking to a model: in the terminal, in a browser, and over an OpenAI-compatible API."""

"""Tokenizers, prompt text generation, salting and the request file format."""

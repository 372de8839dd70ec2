"""The sender processes and their HTTP client. This is the hot path: it must not import numpy or tokenizers."""

"""One module per workload. Each has `generate_entries(load, vocabulary)` and an entry in `prompt_cache`."""

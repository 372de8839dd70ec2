"""The load generator. Imports point down this list: top-level modules, analysis, sending, workloads, prompts."""

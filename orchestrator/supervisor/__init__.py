"""The process that runs as an allocation's batch script: bring-up, monitoring, benchmarking and teardown.

Imports point down this list: `attempt`, `benchmark`, `deployment`, `nodes`, `common`, `agent`.
"""

"""The allocation's nodes: their agents, addresses, ports and checks."""

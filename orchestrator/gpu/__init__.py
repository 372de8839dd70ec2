"""GPU vendor plug-ins. The node agent imports this package, so it uses only the standard library."""

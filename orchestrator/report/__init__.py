"""Reports, plots and comparisons of benchmark results."""

"""The result history's computations: records of runs, their series, and the shifts in each. It does no I/O."""

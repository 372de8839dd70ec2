"""One parser per result format. `registry` maps `BenchmarkPoint.reader` to them."""

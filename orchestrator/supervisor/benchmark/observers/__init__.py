"""Observers run alongside a point's measurement window. `registry` lists them."""

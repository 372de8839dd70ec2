"""The points of each benchmark type. `registry` lists the types."""

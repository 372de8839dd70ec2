"""One module per inference engine, and the interface that they implement (`base`, `context`)."""

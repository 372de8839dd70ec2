"""One module per frontend, and the interface that they implement (`base`, `context`)."""

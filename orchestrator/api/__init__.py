"""The daemon's HTTP server: listeners, REST routes, tokens and the dashboard."""

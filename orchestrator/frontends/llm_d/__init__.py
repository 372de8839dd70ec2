"""llm-d: Envoy, which asks the endpoint picker (EPP) for the worker of each request."""

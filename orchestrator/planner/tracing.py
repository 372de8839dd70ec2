"""The variables through which `observability` enables Dynamo's tracing. The recipe's own override them."""

from orchestrator.config.recipe import Recipe
from orchestrator.engines.context import ExecutionContext

_SPAN_ENV = {"DYN_LOGGING_SPAN_EVENTS": "true", "DYN_LOGGING_JSONL": "true", "DYN_LOG": "debug"}


def build_tracing_env(recipe: Recipe, role: str, execution: ExecutionContext) -> dict[str, str]:
    return build_otel_env(recipe, role) | build_span_env(recipe, role, execution)


def build_otel_env(recipe: Recipe, component: str) -> dict[str, str]:
    """`component` is a worker's role, or `frontend`."""
    config = recipe.observability
    if not (config and config.enable_otel and config.otel_endpoint):
        return {}
    return {
        "DYN_LOGGING_JSONL": "1",
        "OTEL_EXPORT_ENABLED": "1",
        "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": config.otel_endpoint,
        "OTEL_SERVICE_NAME": f"dynamo-{component}",
    }


def build_span_env(recipe: Recipe, component: str, execution: ExecutionContext) -> dict[str, str]:
    if not (recipe.observability and recipe.observability.enabled):
        return {}
    trace_env = {
        "DYN_REQUEST_TRACE": "1",
        "DYN_REQUEST_TRACE_FILE_PATH": f"{execution.log_directory}/dynamo-request-trace",
    }
    return _SPAN_ENV | (trace_env if component == "frontend" else {})

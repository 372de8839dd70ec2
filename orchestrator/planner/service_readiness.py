"""Converts a service's `readiness` block to probes."""

import shlex

from orchestrator.config.services import ReadinessConfig, ServiceConfig
from orchestrator.engines.ports import format_url
from orchestrator.model import placeholders
from orchestrator.model.plan import ReadinessProbe, Step
from orchestrator.model.records import replace
from orchestrator.planner.service_context import ServiceContext

_MARKER_LINE = "slurmserve: the readiness file exists"


def apply_readiness(step: Step, readiness: ReadinessConfig, context: ServiceContext) -> Step:
    """Return `step` with the probe that `readiness` names, or unchanged if it names none."""
    listener, timeout_s = readiness.http or readiness.tcp, readiness.timeout_seconds
    if readiness.file:
        # The service's own node watches the file, because NFS may tell another node for a minute that it is missing.
        path = shlex.quote(f"{context.execution.log_directory}/{readiness.file.path}")
        wait = f"while kill -0 $$ 2>/dev/null && [ ! -f {path} ]; do sleep 0.2; done"
        watcher = f"rm -f {path} || exit; ( ({wait}; [ -f {path} ] && echo {_MARKER_LINE}) & )"
        step = replace(step, preamble=(watcher, *step.preamble))
        probe = ReadinessProbe(kind="log", target=f"{_MARKER_LINE}$", timeout_s=timeout_s)
    elif readiness.log:
        probe = ReadinessProbe(kind="log", target=readiness.log.pattern, timeout_s=timeout_s)
    elif port_number := listener.port if listener else readiness.port:
        port = context.builder.ports.reserve_port(context.node, port_number, step.name, at=(*context.at, "readiness"))
        if readiness.http:
            url = f"{format_url(context.node, port)}/{readiness.http.path.removeprefix('/')}"
            probe = ReadinessProbe(kind="http", target=url, status=readiness.http.status, timeout_s=timeout_s)
        else:
            address = f"{placeholders.format_ip(context.node)}:{port}"
            probe = ReadinessProbe(kind="tcp", target=address, timeout_s=timeout_s)
    else:
        return step
    return replace(step, ready=(probe,))


def apply_readiness_timeout(probe: ReadinessProbe, service: ServiceConfig) -> ReadinessProbe:
    """Give a built-in probe of etcd, NATS or Mooncake's master the timeout that the service sets, if any."""
    if service.readiness and "timeout_seconds" in service.readiness.given:
        return replace(probe, timeout_s=service.readiness.timeout_seconds)
    return probe

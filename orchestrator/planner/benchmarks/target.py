"""`benchmark.target_service`: a service that receives the client's requests instead of the frontend."""

from orchestrator.engines.errors import PlanError
from orchestrator.model.records import replace
from orchestrator.planner.inputs import PlanInputs
from orchestrator.planner.phases import DeploymentPlan
from orchestrator.planner.services import list_service_nodes


def apply_target_service(inputs: PlanInputs, deployment: DeploymentPlan) -> DeploymentPlan:
    """Return `deployment` as the client sees it: with the service's first instance as its public endpoint."""
    name, port = inputs.recipe.benchmark.target_service, inputs.recipe.benchmark.target_port
    if name is None:
        if port is not None:
            raise PlanError("target_port has no service", at=("benchmark", "target_port"), hint="Set target_service.")
        return deployment
    key_path = ("benchmark", "target_service")
    services = {
        service.name: service
        for service in inputs.recipe.services
        if service.enabled and not service.external and not (service.placement and service.placement.per == "worker")
    }
    if name not in services:
        raise PlanError(
            f"{name} is not a service that this job starts, or it runs once for each worker",
            at=key_path,
            hint=f"Choose one of: {', '.join(services)}." if services else "Declare it in `services`.",
        )
    if port is None and (readiness := services[name].readiness):
        port = (readiness.http or readiness.tcp or readiness).port
    nodes = list_service_nodes(inputs, services[name])
    if port is None or not nodes:
        raise PlanError(
            f"service {name} has no readiness port, or no node",
            at=key_path,
            hint="Set `benchmark.target_port`, and check the service's `placement`.",
        )
    return replace(deployment, public_node=nodes[0], public_port=str(port))

"""The supported frontends."""

from orchestrator.engines.registry import ENGINES
from orchestrator.engines.specs import InspectionSpec
from orchestrator.frontends.atomesh import AtomeshFrontend
from orchestrator.frontends.base import FrontendPlugin
from orchestrator.frontends.dynamo import DynamoFrontend
from orchestrator.frontends.dynamo_direct import DynamoDirectFrontend
from orchestrator.frontends.infera import InferaFrontend
from orchestrator.frontends.llm_d.frontend import LlmdFrontend
from orchestrator.frontends.sgl_router import SglRouterFrontend
from orchestrator.frontends.sglang import SglangFrontend
from orchestrator.frontends.sglang_router import SglangRouterFrontend
from orchestrator.frontends.smg import SmgFrontend
from orchestrator.frontends.tilert_router import TilertRouterFrontend
from orchestrator.frontends.trtllm_serve import TrtllmServeFrontend
from orchestrator.frontends.vllm import VllmFrontend
from orchestrator.frontends.vllm_router import VllmRouterFrontend
lazy from orchestrator.config.recipe import Recipe

FRONTENDS: dict[str, FrontendPlugin] = {
    frontend.name: frontend
    for frontend in (
        DynamoFrontend(),
        SglangRouterFrontend(),
        SglangFrontend(),
        VllmFrontend(),
        TrtllmServeFrontend(),
        DynamoDirectFrontend(),
        VllmRouterFrontend(),
        SglRouterFrontend(),
        SmgFrontend(),
        LlmdFrontend(),
        AtomeshFrontend(),
        TilertRouterFrontend(),
        InferaFrontend(),
    )
}


def find_frontend(recipe: Recipe) -> FrontendPlugin | None:
    """Return None for `frontend.type: none`, which runs only services."""
    return FRONTENDS.get(recipe.frontend.type)


def uses_dynamo(recipe: Recipe) -> bool:
    frontend = find_frontend(recipe)
    return frontend is not None and frontend.uses_dynamo


def list_inspection_specs() -> list[InspectionSpec]:
    """Return the spec of every engine and then of every frontend. Several may name the same package."""
    specs = [engine.inspection for engine in ENGINES.values()]
    return specs + [frontend.inspection for frontend in FRONTENDS.values() if frontend.inspection]

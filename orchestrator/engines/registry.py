"""The supported engines."""

from orchestrator.engines.atom import AtomEngine
from orchestrator.engines.base import EnginePlugin
from orchestrator.engines.mocker import MockerEngine
from orchestrator.engines.sglang import SglangEngine
from orchestrator.engines.tilert import TileRtEngine
from orchestrator.engines.tokenspeed import TokenSpeedEngine
from orchestrator.engines.trtllm import TrtllmEngine
from orchestrator.engines.vllm import VllmEngine
lazy from orchestrator.config.recipe import Recipe

ENGINES: dict[str, EnginePlugin] = {
    engine.name: engine
    for engine in (
        SglangEngine(),
        VllmEngine(),
        TrtllmEngine(),
        AtomEngine(),
        TokenSpeedEngine(),
        TileRtEngine(),
        MockerEngine(),
    )
}


def get_role_engines(recipe: Recipe) -> dict[str, EnginePlugin]:
    """Return the engine of each role that `recipe` has, prefill first."""
    return {name: ENGINES[recipe.get_engine(role).type] for name, role in recipe.roles.get_present().items()}

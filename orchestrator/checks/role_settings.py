"""The planned workers of one role, with their engine's view of the recipe's flags."""

from collections.abc import Iterator

from msgspec import Struct

from orchestrator.config.recipe import Recipe
from orchestrator.config.roles import RoleConfig
from orchestrator.config.yaml_tree import KeyPath
from orchestrator.engines.arguments import EngineArgs
from orchestrator.engines.base import EnginePlugin
from orchestrator.engines.registry import ENGINES
from orchestrator.engines.specs import Parallelism
from orchestrator.model.plan import Plan, Step


class RoleSettings(Struct, frozen=True, kw_only=True):
    name: str
    config: RoleConfig
    engine: EnginePlugin
    worker_count: int
    gpus_per_worker: int
    nodes_per_worker: int
    steps: tuple[Step, ...]
    """The steps of the role's first worker."""
    args: EngineArgs
    parallelism: Parallelism

    @property
    def env(self) -> dict[str, str]:
        return self.steps[0].env

    def locate_arg(self, setting: str = "") -> KeyPath:
        """Return the path of the recipe key that sets `setting`, or else of the role's `args`."""
        return ("roles", self.name, "args", *self.args.find_keys(setting))


def collect_role_settings(recipe: Recipe, plan: Plan) -> Iterator[RoleSettings]:
    steps_by_name = {step.name: step for step in plan.steps}
    for name, role in recipe.roles.get_present().items():
        workers = [worker for worker in plan.workers if worker.role == name]
        steps = tuple(steps_by_name[step_name] for step_name in workers[0].steps)
        engine = ENGINES[workers[0].engine]
        # A rehearsal's mockers get none of the engine's flags.
        args = engine.parse_args({} if plan.rehearsal else role.args)
        yield RoleSettings(
            name=name,
            config=role,
            engine=engine,
            worker_count=len(workers),
            gpus_per_worker=workers[0].gpus,
            nodes_per_worker=len({node for step in steps for node in step.nodes}),
            steps=steps,
            args=args,
            parallelism=engine.get_parallelism(args, workers[0].gpus),
        )

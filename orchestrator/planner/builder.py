"""Collects the steps, files, ports, images and warnings of a plan."""

from orchestrator.config.yaml_tree import KeyPath
from orchestrator.engines.context import ExecutionContext
from orchestrator.engines.errors import ErrorCollector, PlanError
from orchestrator.engines.ports import PortAllocator
from orchestrator.model.plan import MEMORY_OPTIONS, Step
from orchestrator.model.records import replace
from orchestrator.planner.containers import ContainerResolver
from orchestrator.planner.inputs import PlanInputs

_CPU_OPTIONS = frozenset(("exact", "exclusive", "cpus-per-task", "cpus-per-gpu"))
_ROLES_WITHOUT_RECIPE_OPTIONS = frozenset(("nginx", "host-setup", "host-teardown", "stage", "exporter"))
# srt-slurm exports the recipe's `environment` in its batch script, so the user's programs inherit it.
_ROLES_INHERITING_ENVIRONMENT = frozenset(("frontend", "client", "service", "service-build", "mooncake"))


class PlanBuilder:
    """Holds only output. What one phase passes to the next is in `phases`."""

    def __init__(self, inputs: PlanInputs, collector: ErrorCollector) -> None:
        self.inputs = inputs
        self.collector = collector
        """Once it has an error, the steps are incomplete, and serve only to find further errors."""
        self.ports = PortAllocator(inputs.layout.node_count, is_shared=inputs.cluster.shared_ports)
        self.containers = ContainerResolver(inputs.recipe, inputs.cluster, inputs.request, inputs.layout, collector)
        self.steps: dict[str, Step] = {}
        self.files: dict[str, str] = {}
        self.warnings: dict[str, KeyPath] = {}
        """The recipe key that each message is about."""

    def add_warning(self, message: str, at: KeyPath) -> None:
        self.warnings.setdefault(message, at)

    def add_step(self, step: Step, execution: ExecutionContext) -> str:
        """Return the step's name. Raise PlanError if another step has it."""
        if step.name in self.steps:
            raise PlanError(
                f"two steps would be named {step.name}", at=("services",), hint="Rename or remove one service."
            )
        self.steps[step.name] = self.configure_step(step, execution)
        return step.name

    def configure_step(self, step: Step, execution: ExecutionContext) -> Step:
        """Return `step` with its container, preamble, inherited variables, and default CPU and memory options."""
        # A worker's options are merged with its role's. srt-slurm gives nginx and the host tasks none.
        is_exempt = step.worker is not None or step.role in _ROLES_WITHOUT_RECIPE_OPTIONS
        options = ({} if is_exempt else self.inputs.recipe.srun_options) | step.srun_options
        # Without these a step gets the site's default memory, and may get a single CPU.
        if MEMORY_OPTIONS.isdisjoint(options):
            options["mem"] = "0"
        if _CPU_OPTIONS.isdisjoint(options):
            options["whole"] = ""
        workdir = options.pop("container-workdir", None)
        if execution.container is None or self.inputs.cluster.runtime != "pyxis":
            options = {name: value for name, value in options.items() if "container-" not in name}
        environment = self.inputs.recipe.environment if step.role in _ROLES_INHERITING_ENVIRONMENT else {}
        return replace(
            step,
            inherited_env={name: value for name, value in environment.items() if name not in step.env},
            container=execution.container and replace(execution.container, workdir=workdir),
            preamble=execution.preamble + step.preamble,
            srun_options=options,
        )

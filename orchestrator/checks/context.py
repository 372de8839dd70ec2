"""The facts that rules may read. They are collected beforehand, so that a rule does no I/O."""

from collections.abc import Mapping
from typing import Literal

from msgspec import Struct

from orchestrator.checks.checkpoint import CheckpointInfo
from orchestrator.checks.flag_validation import PackageInspection
from orchestrator.checks.role_settings import RoleSettings
from orchestrator.config.cluster_model import ClusterConfig
from orchestrator.config.recipe import Recipe
from orchestrator.engines.dynamo import DYNAMO_INSPECTION
from orchestrator.engines.registry import ENGINES
from orchestrator.frontends.registry import FRONTENDS
from orchestrator.gpu.registry import find_gpu_model, parse_model_name
from orchestrator.model.errors import SlurmserveError
from orchestrator.model.plan import Plan, Step
from orchestrator.slurm.records import SlurmNode, SlurmPartition

GIB = 1 << 30

PathStatus = Literal["exists", "missing", "unknown"]
"""`missing`: the parent directory has other entries. `unknown`: the path may exist only on the nodes."""


class MissingFact(Struct, frozen=True):
    """A fact that could not be collected."""

    reason: str


UNKNOWN_WORKFLOW_ENV = MissingFact("the workflow's variables are not set here")


class SlurmFacts(Struct, frozen=True, kw_only=True):
    partitions: list[SlurmPartition]
    nodes: list[SlurmNode]
    submit_error: SlurmserveError | None
    """The error of `sbatch --test-only`, if it failed."""


class CheckContext(Struct, frozen=True, kw_only=True):
    recipe: Recipe
    schema: int
    plan: Plan
    cluster: ClusterConfig
    env: Mapping[str, str]
    """The variables that every step inherits: the submitter's and the cluster's."""
    roles: tuple[RoleSettings, ...]
    checkpoint: CheckpointInfo | MissingFact
    model_revision: str | None
    inspections: Mapping[str | None, PackageInspection | MissingFact]
    """Keyed like `Plan.images`, and by None for steps outside a container if they need an inspection."""
    slurm: SlurmFacts | MissingFact
    paths: Mapping[str, PathStatus]
    is_submission: bool = True

    @property
    def awaits_workflow_env(self) -> bool:
        """Whether the recipe is checked outside the InferenceX workflow that exports its command's variables."""
        is_workflow_command = "/infmax-workspace/" in (self.recipe.benchmark.command or "")
        return is_workflow_command and not self.is_submission and "RESULT_FILENAME" not in self.env

    @property
    def client_env(self) -> dict[str, str]:
        return {**self.env, **self.recipe.environment, **self.recipe.benchmark.env}

    @property
    def real_engine_roles(self) -> list[RoleSettings]:
        """The roles whose engine is not simulated."""
        return [role for role in self.roles if not role.engine.is_simulated]

    @property
    def gpu_type(self) -> str:
        """The GPU model without its vendor: `gb200` for the Gres type `nvidia_gb200`."""
        return parse_model_name(self.plan.gpu_type)

    @property
    def gpu_memory_gib(self) -> float | None:
        model = find_gpu_model(self.plan.gpu_type)
        return self.cluster.gpu_memory_gib or (model.memory_gib if model else None)

    @property
    def typical_node_memory_gib(self) -> float | None:
        model = find_gpu_model(self.plan.gpu_type)
        return model.host_memory_gib if model else None

    def get_inspection(self, step: Step) -> PackageInspection | MissingFact | None:
        """Return None if `step` runs outside a container and the recipe gives nothing to check there."""
        return self.inspections[step.container.image] if step.container else self.inspections.get(None)

    def get_version(self, step: Step, package: str) -> str | None:
        """Return a package's version where `step` runs: as inspected, or else as pinned or declared."""
        distribution = _get_distribution(package)
        inspection = self.get_inspection(step)
        if isinstance(inspection, PackageInspection):
            return inspection.versions.get(distribution)
        if distribution == DYNAMO_INSPECTION.distribution:
            if step.container is None:
                return self.cluster.dynamo_version
            if pin := self.plan.images[step.container.image].dynamo:
                return pin.value if pin.kind in ("pypi", "wheel") else None
        return get_declared_versions(self.recipe).get(distribution, (None, None))[1]

    def list_partitions(self, directives: Mapping[str, str]) -> list[SlurmPartition]:
        """Return the partitions in which a job component with these sbatch `directives` may run."""
        if isinstance(self.slurm, MissingFact):
            return []
        names = directives.get("partition", "").split(",")
        return [p for p in self.slurm.partitions if p.name in names or (names == [""] and p.is_default)]

    def list_nodes(self, partitions: list[SlurmPartition]) -> list[SlurmNode]:
        names = {name for partition in partitions for name in partition.nodes}
        return [] if isinstance(self.slurm, MissingFact) else [node for node in self.slurm.nodes if node.name in names]


def get_declared_versions(recipe: Recipe) -> dict[str, tuple[str, str]]:
    """Return the key and version of each entry in `identity.frameworks`, by distribution name."""
    aliases = {"flashinfer": "flashinfer-python"}
    frameworks = recipe.identity.frameworks if recipe.identity else {}
    return {
        aliases.get(key.lower()) or _get_distribution(key.lower()).replace("_", "-"): (key, version)
        for key, version in frameworks.items()
    }


def _get_distribution(name: str) -> str:
    """Return the distribution of the engine or frontend `name`. Any other name is returned unchanged."""
    engine = ENGINES.get(name)
    plugin = engine if engine and not engine.is_simulated else FRONTENDS.get(name)
    return plugin.inspection.distribution if plugin and plugin.inspection else name

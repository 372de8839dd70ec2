"""The model of a cluster file: every key of srt-slurm's `srtslurm.yaml`, and slurmserve's own keys."""

import sys
from typing import Annotated, Literal

from msgspec import Meta, convert, field

from orchestrator.config.fields import (
    ConfigModel,
    EnvVariables,
    FreeMap,
    NonEmptyStr,
    PolicyKeys,
    PositiveInt,
    SlurmOptions,
    TimeLimit,
)
from orchestrator.config.observability import ExporterConfig
from orchestrator.config.recipe import HealthCheck, Recipe
from orchestrator.config.services import HostSetup
from orchestrator.gpu.registry import DEFAULT_GPU_VENDOR
from orchestrator.model.policy import JobPolicy
from orchestrator.model.site import SiteSettings


class LimitsConfig(ConfigModel, frozen=True, kw_only=True):
    """Limits on what slurmserve has running or pending in Slurm at once. Further jobs wait in the daemon's
    queue."""

    max_jobs: PositiveInt | None = None
    """The maximum number of Slurm jobs."""
    max_nodes: PositiveInt | None = None
    """The maximum number of nodes, summed over all jobs."""


class ClusterConfig(ConfigModel, frozen=True, kw_only=True):
    """The settings of one Slurm cluster. Every key is optional, and a recipe's value overrides the cluster's."""

    cluster: str = "default"
    """The cluster's name. If the key is omitted, the file's name is used."""
    default_account: str | None = None
    """The Slurm account for recipes without `slurm.account`."""
    default_partition: str | None = None
    """The Slurm partition for recipes without `slurm.partition`."""
    default_time_limit: TimeLimit | None = None
    """The time limit for recipes without `slurm.time_limit`."""
    gpus_per_node: PositiveInt | None = None
    """The number of GPUs on a node, for schema 2 recipes without `resources.gpus_per_node`."""
    default_gpu_type: str | None = None
    """The GPU type for recipes without `resources.gpu_type`."""
    gpu_memory_gib: Annotated[float, Meta(gt=0)] | None = None
    """The memory of one GPU, in GiB. The preflight checks use it."""
    node_memory_gib: Annotated[float, Meta(gt=0)] | None = None
    """The host memory of one node, in GiB. The preflight checks use it."""
    price_per_gpu_hour: Annotated[float, Meta(gt=0, le=1e9)] | None = None
    """The price of one GPU for one hour, in any currency. Results then have a cost per million output tokens."""
    architecture: Literal["x86_64", "aarch64"] | None = None
    """The CPU architecture of the compute nodes. The default is that of the login node."""
    exclude_nodes: tuple[str, ...] = ()
    """Nodes that no job may use. Each entry is a node name or a Slurm host list."""
    network_interface: str | None = None
    """The network interface from which each node's IP address is taken. If empty, it is detected."""
    visible_devices_env: NonEmptyStr = DEFAULT_GPU_VENDOR.visible_devices_variable
    """The environment variable that selects the GPUs of a process."""

    model_paths: dict[str, str] = field(default_factory=dict)
    """Aliases that a recipe can use as `model.path`, each with the path that it stands for."""
    containers: dict[str, str] = field(default_factory=dict)
    """Aliases that a recipe can use for an image. The value `none` runs without a container."""
    dynamo_version: str | None = None
    """The Dynamo version that is installed for steps that run outside a container."""
    runtime: Literal["pyxis", "apptainer", "none"] = "pyxis"
    """The container runtime."""
    import_on: Literal["slurm", "login"] = "slurm"
    """Where images are imported: in a small Slurm job, or on the login node."""

    import_sbatch: SlurmOptions = field(default_factory=dict)
    """sbatch directives for image import jobs, such as a partition without GPUs."""

    use_gpus_per_node_directive: bool = True
    """Pass `--gpus-per-node` to sbatch."""
    use_segment_sbatch_directive: bool = True
    """Pass `--segment` to sbatch, if this Slurm version supports it."""
    use_exclusive_sbatch_directive: bool = False
    """Pass `--exclusive` to sbatch."""
    use_het_jobs: bool = False
    """The value for recipes without `resources.het_jobs`."""
    default_sbatch_directives: SlurmOptions = field(default_factory=dict)
    """sbatch directives for every job. A recipe's `sbatch_directives` override them key by key."""
    default_health_check: HealthCheck | None = None
    """The value for recipes without `health_check`."""
    default_host_setup: HostSetup | None = None
    """The value for recipes without `host_setup`."""
    default_mounts: dict[str, str] = field(default_factory=dict)
    """Mounts for every container, as a map from host path to container path. `$VAR` is expanded."""
    default_bash_preamble: str | None = None
    """Shell commands that run at the start of every step except nginx, before the step's variables are set."""
    default_reuse_container: bool = False
    """The default of a recipe's `reuse_container`."""
    default_gpu_exporter: ExporterConfig | None = None
    """The default exporter of GPU metrics."""
    default_nvswitch_exporter: ExporterConfig | None = None
    """The value for recipes that enable `telemetry` without `telemetry.nvswitch_exporter`."""
    nginx_raise_ulimit: bool = False
    """The value for recipes without `frontend.nginx_raise_ulimit`."""
    preflight: bool = True
    """Check before submission that the model and the image exist."""
    git_http_version: str | None = None
    """The value of Git's `http.version` setting for clones."""
    reporting: FreeMap | None = None
    """srt-slurm's status webhooks and log uploads."""

    srtctl_root: str | None = None
    """The path of an srt-slurm checkout, whose `configs/`, `benchmarks/` and `outputs/` directories are used."""
    output_dir: str | None = None
    """A directory to use instead of `outputs/` in `srtctl_root`."""
    jobs_dir: str | None = None
    """The parent of the job directories, on the shared filesystem."""
    images_dir: str | None = None
    """The directory of the image cache, on the shared filesystem."""
    cache_dir: str | None = None
    """The directory for downloaded models and prepared prompts, on the shared filesystem."""
    configs_dir: str | None = None
    """The directory that is mounted at `/configs`. The default is `configs/` in `srtctl_root`."""
    rule_dirs: tuple[str, ...] = ()
    """Directories with the site's own check rules and diagnosis rules."""

    python: str | None = None
    """The Python interpreter on the compute nodes that has slurmserve installed. The default is the one that
    slurmserve is running in."""
    login_python: str | None = None
    """With `ssh`: the interpreter on the login node that has slurmserve installed, if `python` cannot run there."""
    path: tuple[str, ...] = ()
    """Directories to prepend to PATH for steps outside a container, such as etcd and nats-server."""
    env: EnvVariables = field(default_factory=dict)
    """Environment variables for Slurm's commands and for every step, such as SLURM_CONF."""
    ssh: NonEmptyStr | None = None
    """The login node to control over SSH from another machine: `[user@]host[:port]`, or a host in
    `~/.ssh/config`."""
    shared_ports: bool = False
    """All nodes share one network stack, and therefore one set of ports, as in the rootless lab."""
    fake_gpus: bool = False
    """The GPUs that Slurm reports do not exist, as in the lab."""
    limits: LimitsConfig = field(default_factory=LimitsConfig)
    """Limits on what slurmserve has running or pending in Slurm at once."""
    policy: PolicyKeys = field(default_factory=dict)
    """The default `policy` of every recipe."""

    warnings: tuple[str, ...] = ()
    """The warnings from loading the file. This field is not a key of the file."""

    def build_site_settings(self) -> SiteSettings:
        return SiteSettings(
            python=self.python or sys.executable,
            runtime=self.runtime,
            path=self.path,
            env=self.env,
            network_interface=self.network_interface or None,
            visible_devices_env=self.visible_devices_env,
            shared_ports=self.shared_ports,
            fake_gpus=self.fake_gpus,
            cache_dir=self.cache_dir or "",
            rule_dirs=self.rule_dirs,
            bash_preamble=self.default_bash_preamble or "",
        )

    def resolve_policy(self, recipe: Recipe) -> JobPolicy:
        """Return the cluster's policy, overridden by the recipe's.

        `waive`, `required_env` and `ignored_inputs` are concatenated instead.
        """
        keys = self.policy | recipe.policy
        for key in ("waive", "required_env", "ignored_inputs"):
            keys[key] = list(dict.fromkeys([*self.policy.get(key, ()), *recipe.policy.get(key, ())]))
        return convert(keys, JobPolicy)

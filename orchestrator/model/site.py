"""The cluster settings that the supervisor needs."""

from typing import Literal

from msgspec import Struct, field


class SiteSettings(Struct, frozen=True, kw_only=True):
    python: str
    """The interpreter, on the compute nodes, that has this package."""
    runtime: Literal["pyxis", "apptainer", "none"] = "pyxis"
    path: tuple[str, ...] = ()
    """Directories that are prepended to PATH for steps outside a container: etcd, nats-server, the lab's Python."""
    env: dict[str, str] = field(default_factory=dict)
    """Variables that Slurm's commands and all steps need here, such as SLURM_CONF."""
    bash_preamble: str = ""
    """The cluster's `default_bash_preamble`. In a step's `preamble`, it runs before the step's variables are set."""
    network_interface: str | None = None
    shared_ports: bool = False
    """The nodes share one network stack, as in the rootless lab."""
    fake_gpus: bool = False
    visible_devices_env: str = "CUDA_VISIBLE_DEVICES"
    cache_dir: str = ""
    """A shared directory for data that is reused across jobs, such as prepared prompts."""
    rule_dirs: tuple[str, ...] = ()
    """Directories with the site's own diagnosis and check rules."""

"""The interface that each GPU vendor implements."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol, TypedDict

type ToolRunner = Callable[[Sequence[str]], tuple[int, str]]
"""Runs a command on the node, and returns its exit status and its output."""

type GpuReadings = dict[str, GpuReading]
"""By each GPU's index on the node."""


class GpuQueryError(Exception):
    """The vendor's driver is installed, but a query failed."""


class GpuDevice(TypedDict):
    """One GPU as the node checks see it. The node agent sends it to the supervisor as JSON."""

    index: int
    used_mib: int
    processes: list[str]
    """The processes that hold memory on the GPU, as far as this job can see them."""
    has_coherent_memory: bool
    """Whether the GPU's memory is also a NUMA node of the host, so that page cache counts as used."""


class GpuReading(TypedDict):
    """One GPU's sensors, each of which is None if the GPU does not report it."""

    uuid: str
    power_w: float | None
    utilization_pct: float | None
    temperature_c: float | None
    clock_mhz: float | None
    memory_clock_mhz: float | None
    throttle_reasons: list[str] | None
    """What holds the clocks down: any of `power_cap`, `thermal` and `hardware`."""


class GpuSensors(Protocol):
    def read_gpus(self) -> GpuReadings:
        """Read all GPUs, without starting a process."""


class GpuModel(NamedTuple):
    memory_gib: int
    host_memory_gib: int
    """The host memory of a typical node with this GPU."""


class PowerSource(NamedTuple):
    """Where power samples come from. The field names are keys of the power manifest."""

    producer: str
    source_metric: str
    power_scope: str


class GpuVendor(Protocol):
    name: str
    """In lower case, as it prefixes a Gres type such as `nvidia_gb200`."""
    display_name: str
    state_dump_argv: tuple[str, ...]
    """The command whose output is saved beside the stacks of a hung step."""
    visible_devices_variable: str
    ignores_other_masks: bool
    """False if the runtime applies its mask to the devices that another mask variable has left."""
    compiler_names: frozenset[str]
    """The process names of the kernel compilers. A worker that runs one is making progress."""
    container_hook_prefix: str
    """The prefix of the variables that enroot's hook for this vendor reads."""
    hide_devices_env: Mapping[str, str]
    """The variables that disable that hook."""
    apptainer_option: str
    """The option that makes the GPUs available in an Apptainer container."""
    models: Mapping[str, GpuModel]
    """By model name in lower case, such as `h100`."""
    model_pattern: str
    """A regular expression that is found in the Gres types of this vendor's GPUs."""
    container_devices: tuple[str, ...]
    """The device files that a container must mount, because no hook of the runtime adds them."""
    power_source: PowerSource

    def is_present(self) -> bool:
        """Whether this machine has the vendor's driver."""

    def list_devices(self, run_tool: ToolRunner) -> list[GpuDevice]:
        """Return the node's GPUs. Raise GpuQueryError if the query fails."""

    def open_sensors(self) -> GpuSensors:
        """Raise GpuQueryError if the driver cannot be read."""

"""The parameters of the built-in load generator for one benchmark point."""

from typing import Literal

from msgspec import Struct


class AgenticSpec(Struct, frozen=True, kw_only=True):
    """The parameters of generated sessions. The first turn adds `LoadSpec.isl` tokens to a shared prefix."""

    turns: int = 8
    prefix_tokens: int = 2048
    prefixes: int = 4
    """The number of distinct system prompts that the sessions share."""
    turn_tokens: int = 512
    """The tokens that each later turn adds, in addition to the model's response."""
    think_time_s: float = 1.0
    """The mean of the exponentially distributed delay between a response and the next turn."""


class SlowDownSpec(Struct, frozen=True, kw_only=True):
    """Throttles SGLang's decode workers at the start of a point, so that their batches fill."""

    urls: tuple[str, ...]
    """The base URLs of the decode leaders."""
    sleep_s: float
    wait_s: float


class ChatFrame(Struct, frozen=True, kw_only=True):
    """The text that an engine's own chat encoding puts around one user message."""

    before: str
    after: str
    sample_ids: tuple[int, ...] = ()
    """The engine's token ids for `before + after`, used to verify that the client's tokenizer matches."""


class LoadSpec(Struct, frozen=True, kw_only=True):
    concurrency: int
    requests: int
    """For the agentic workload, `concurrency`, `requests` and `warmup_requests` count sessions."""
    warmup_requests: int = 0
    isl: int = 0
    osl: int = 0
    rate: float | None = None
    """Requests per second, with Poisson arrivals. If None, a request is sent whenever a slot is free."""
    workload: Literal["random", "dataset", "agentic"] = "random"
    endpoint: Literal["completions", "chat"] = "completions"
    """The agentic workload always uses chat."""
    range_ratio: float = 0.8
    chat_template: bool = True
    tokenizer: str = ""
    """A directory on the client's node, or a Hugging Face repository id."""
    trust_remote_code: bool = True
    """Run the Python files in the tokenizer's directory, as the serving engine does."""
    custom_tokenizer: str | None = None
    chat_frame: ChatFrame | None = None
    """For a custom tokenizer that needs the engine's code. The supervisor obtains it from the engine's container."""
    dataset_path: str | None = None
    """A JSON lines data set, or a trace for the agentic workload. In a plan, this is the path inside the container."""
    agentic: AgenticSpec = AgenticSpec()
    slow_down: SlowDownSpec | None = None
    reuse_connections: bool = False
    seed: int = 0

    @property
    def needs_engine_encoding(self) -> bool:
        """Whether `chat_frame` has to come from the engine's own tokenizer code."""
        # glm_moe_dsa only requires that tokenizer.json is loaded unmodified.
        is_custom = self.custom_tokenizer not in (None, "", "glm_moe_dsa")
        return is_custom and self.chat_template and self.workload == "random"

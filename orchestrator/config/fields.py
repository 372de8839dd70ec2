"""The base class of the recipe and cluster models, and their shared field types."""

import re
from collections.abc import Callable, Collection
from typing import Annotated, Any, Self

from msgspec import Meta, Struct, convert, structs, to_builtins

from orchestrator.model.policy import JobPolicy


class ConfigModel(Struct, frozen=True, kw_only=True):
    given: frozenset[str] = frozenset()
    """The keys that the file sets explicitly. This field is not a key of the file."""

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> Self:
        """Rebuild a model from the result of `data`."""
        return convert(data, cls)

    def with_changes(self, **keys: Any) -> Self:
        return structs.replace(self, given=self.given.union(keys), **keys)

    def data(self, *, only_given: bool = False, nulls: bool = True) -> dict[str, Any]:
        """Return the model as JSON-compatible values. `only_given` omits the keys that the file does not set."""

        def dump_value(value: Any) -> Any:
            if isinstance(value, ConfigModel):
                return value.data(only_given=only_given, nulls=nulls)
            if isinstance(value, dict):
                return {key: dump_value(item) for key, item in to_builtins(value, str_keys=True).items()}
            return list(map(dump_value, value)) if isinstance(value, tuple | list) else value

        return {
            key: dump_value(value)
            for key, value in structs.asdict(self).items()
            if (key in self.given if only_given else key != "given") and (nulls or value is not None)
        }


class BeforeValidator(Struct, frozen=True):
    """`Annotated` metadata: converts a value before its type is checked. `apply` raises ValueError to reject it."""

    apply: Callable[[Any], Any]


class AfterValidator(Struct, frozen=True):
    """`Annotated` metadata: converts a value after its type is checked. `apply` raises ValueError to reject it."""

    apply: Callable[[Any], Any]


class PartialModel(Struct, frozen=True):
    """`Annotated` metadata: a dict that accepts the fields of `model`, and holds only those that were set."""

    model: type[Struct]


class OneOf(Struct, frozen=True, eq=False):
    """`Annotated` metadata: a string that must be in `choices`, such as the keys of a table."""

    choices: Collection[str]


NonNegativeInt = Annotated[int, Meta(ge=0)]
PositiveInt = Annotated[int, Meta(ge=1)]
PortNumber = Annotated[int, Meta(ge=1, le=65535)]
PositiveSeconds = Annotated[float, Meta(gt=0)]
NonEmptyStr = Annotated[str, Meta(min_length=1)]


def _normalize_slurm_options(options: dict[str, str]) -> dict[str, str]:
    return {
        key.removeprefix("--"): "" if value.lower() == "true" else value
        for key, value in options.items()
        if value.lower() != "false"
    }


SlurmOptions = Annotated[dict[str, str], AfterValidator(_normalize_slurm_options)]
"""Slurm options: `--key=value`, or a bare `--key` if the value is empty or true. False omits the option."""

FreeMap = dict[str, Any]
"""Another program's settings. They are not validated, and keep their YAML types."""


def _validate_variable_names(env: dict[str, str]) -> dict[str, str]:
    for name in env:
        if not name or "=" in name or name.split() != [name]:
            raise ValueError(f"{name!r} cannot be the name of a variable; write NAME: value")
    return env


EnvVariables = Annotated[dict[str, str], AfterValidator(_validate_variable_names)]

_TIME_LIMIT = re.compile(r"(\d+-)?\d+(:\d+){0,2}|unlimited|infinite", re.IGNORECASE)


def _validate_time_limit(text: str) -> str:
    if not _TIME_LIMIT.fullmatch(text):
        raise ValueError(f"{text!r} is not a Slurm time; write HH:MM:SS, D-HH:MM:SS or minutes")
    return text


TimeLimit = Annotated[str, AfterValidator(_validate_time_limit)]


def _validate_regex(text: str) -> str:
    try:
        re.compile(text)
    except re.error as error:
        raise ValueError(f"{text!r} is not a regular expression: {error}") from error
    return text


RegexPattern = Annotated[str, AfterValidator(_validate_regex)]


def _parse_number_list(value: object) -> object:
    if isinstance(value, str):
        if re.fullmatch(r"\d{1,3}(,\d{3})+", value):
            raise ValueError(f"{value!r} could be one number or several; leave the comma out, or write a list")
        return re.split(r"\s*[x, ]\s*", value.strip(), flags=re.IGNORECASE)
    return [value] if isinstance(value, int | float) else value


NUMBER_LIST_SHORTHAND = BeforeValidator(_parse_number_list)
"""Accepts `4x8x16`, `4,8,16` or a single number for a list of numbers."""


def allow_shorthand(key: str) -> BeforeValidator:
    """Accept a string in place of a block, as the value of `key`: `engine: vllm` for `engine: {type: vllm}`."""
    return BeforeValidator(lambda value: {key: value} if isinstance(value, str) else value)


_SEARCH_GOALS = ("max_p99_ttft_ms", "max_p99_itl_ms", "min_tokens_per_user_s")


def _validate_policy(keys: dict[str, Any]) -> dict[str, Any]:
    policy = to_builtins(convert(keys, JobPolicy))
    if search := policy["search"]:
        if search["min_concurrency"] > search["max_concurrency"]:
            raise ValueError("`search.min_concurrency` is greater than `search.max_concurrency`")
        if not any(search[goal] for goal in _SEARCH_GOALS):
            raise ValueError(f"a search needs a goal: {', '.join(_SEARCH_GOALS)}")
    return {key: policy[key] for key in keys}


PolicyKeys = Annotated[dict[str, Any], PartialModel(JobPolicy), AfterValidator(_validate_policy)]
"""Holds only the keys that were set, so that one policy can override another."""

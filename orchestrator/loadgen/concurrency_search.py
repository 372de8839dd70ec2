"""Finds the highest concurrency that meets a goal, by binary search over a geometric grid."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from orchestrator.model.load import LoadSpec
from orchestrator.model.policy import ConcurrencySearchPolicy
from orchestrator.model.records import replace
from orchestrator.results.validation import ValidationResult

# A request rate or a very fast server may leave some slots unused.
_MIN_REACHED_SHARE = 0.9


def list_missed_goals(goal: ConcurrencySearchPolicy, metrics: Mapping[str, float]) -> list[str]:
    """Return a description of each limit in `goal` that `metrics` violate."""
    missed = [
        f"p99 {name} is {value:.1f} ms, above {limit:g}"
        for name, value, limit in (
            ("TTFT", metrics.get("p99_ttft_ms"), goal.max_p99_ttft_ms),
            ("ITL", metrics.get("p99_itl_ms"), goal.max_p99_itl_ms),
        )
        if limit is not None and value is not None and value > limit
    ]
    tpot_ms, min_tokens_per_s = metrics.get("median_tpot_ms"), goal.min_tokens_per_user_s
    if min_tokens_per_s is not None and tpot_ms is not None and tpot_ms * min_tokens_per_s > 1000:
        missed.append(f"a user gets {1000 / tpot_ms:.1f} tokens/s, below {min_tokens_per_s:g}")
    return missed


def _list_unmeasured_goals(goal: ConcurrencySearchPolicy, metrics: Mapping[str, float]) -> list[str]:
    limits = {
        "p99_ttft_ms": goal.max_p99_ttft_ms,
        "p99_itl_ms": goal.max_p99_itl_ms,
        "median_tpot_ms": goal.min_tokens_per_user_s,
    }
    return [f"{name} could not be measured" for name, limit in limits.items() if limit and metrics.get(name) is None]


@dataclass(frozen=True)
class ConcurrencySearch:
    """The immutable state of a search. It assumes that a higher concurrency never meets the goal better."""

    untried: tuple[int, ...]
    best: int | None = None
    ceiling: int | None = None
    """The lowest concurrency that is known to miss the goal."""
    ceiling_reasons: tuple[str, ...] = ()
    """Why `ceiling` misses the goal."""
    is_inconclusive: bool = False
    """The trial at `ceiling` was invalid for a reason other than overload, so it gives no upper bound."""

    @classmethod
    def from_goal(cls, goal: ConcurrencySearchPolicy) -> ConcurrencySearch:
        grid = [goal.min_concurrency]
        while grid[-1] < goal.max_concurrency:
            grid.append(min(goal.max_concurrency, max(grid[-1] + 1, int(grid[-1] * goal.precision))))
        return cls(tuple(grid))

    @property
    def next_concurrency(self) -> int | None:
        """The concurrency to try, or None if the search is finished. Of two midpoints, the lower is cheaper."""
        return self.untried[(len(self.untried) - 1) // 2] if self.untried else None

    def narrow_range(self, *, meets_goal: bool) -> ConcurrencySearch:
        middle = (len(self.untried) - 1) // 2
        if meets_goal:
            return replace(self, untried=self.untried[middle + 1 :], best=self.next_concurrency)
        return replace(self, untried=self.untried[:middle], ceiling=self.next_concurrency)

    def record_trial(
        self, goal: ConcurrencySearchPolicy, reasons: Sequence[str], metrics: Mapping[str, float]
    ) -> ConcurrencySearch:
        """Return the state after the trial at `next_concurrency`. `reasons` say why that trial is invalid."""
        reasons = reasons or _list_unmeasured_goals(goal, metrics)
        miss_reasons = tuple(reasons or list_missed_goals(goal, metrics))
        peak = metrics.get("peak_concurrency")
        if not miss_reasons and peak is not None and peak < _MIN_REACHED_SHARE * (self.next_concurrency or 0):
            miss_reasons = (f"at most {peak:g} requests were in flight",)
        if not miss_reasons:
            return self.narrow_range(meets_goal=True)
        return replace(
            self.narrow_range(meets_goal=False),
            ceiling_reasons=miss_reasons,
            is_inconclusive=bool(reasons) and not metrics.get("failed"),
        )

    @property
    def best_concurrency(self) -> int | None:
        """The result of a finished search, or None if it has none."""
        return None if self.is_inconclusive else self.best

    def get_outcome(self) -> ValidationResult:
        reasons = "; ".join(self.ceiling_reasons)
        if self.is_inconclusive:
            return ValidationResult(reasons=(f"the search could not judge concurrency {self.ceiling}: {reasons}",))
        if self.best is None:
            return ValidationResult(reasons=(f"even concurrency {self.ceiling} misses the goal: {reasons}",))
        above = f"at {self.ceiling}, {reasons}" if self.ceiling else "the search goes no higher"
        return ValidationResult(notes=(f"concurrency {self.best} is the highest that meets the goal; {above}",))


def scale_load(load: LoadSpec, concurrency: int) -> LoadSpec:
    """Return `load` at `concurrency`, with the same number of requests per concurrent stream."""
    return replace(
        load,
        concurrency=concurrency,
        requests=max(1, load.requests * concurrency // load.concurrency),
        warmup_requests=load.warmup_requests * concurrency // load.concurrency,
    )

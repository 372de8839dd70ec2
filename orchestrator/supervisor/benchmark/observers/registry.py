"""Lists the observers, and combines those that a plan uses into one."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from orchestrator.supervisor.benchmark.context import BenchmarkContext
from orchestrator.supervisor.benchmark.observers import cpu_power, gpu_clocks, metrics, power, profiler, slow_down
from orchestrator.supervisor.benchmark.observers.base import CompositeObserver, PointObserver

# Each returns an async context manager that yields an observer, or None if the plan does not use it.
_OBSERVER_FACTORIES = tuple(
    module.open_observer for module in (metrics, gpu_clocks, cpu_power, power, profiler, slow_down)
)


@asynccontextmanager
async def open_observers(context: BenchmarkContext) -> AsyncIterator[PointObserver]:
    """Yield the plan's observers as one. The block spans from deployment readiness to the last point's end."""
    async with AsyncExitStack() as stack:
        observers = [await stack.enter_async_context(factory(context)) for factory in _OBSERVER_FACTORIES]
        yield CompositeObserver([observer for observer in observers if observer])

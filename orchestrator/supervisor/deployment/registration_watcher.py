"""Tracks the Dynamo instances that are registered in etcd, and the worker that owns each."""

import asyncio
import re
from collections import Counter
from collections.abc import Callable, Iterable

from orchestrator.engines.dynamo import GATEWAY_ENGINE_ID_PATTERN
from orchestrator.engines.registry import ENGINES
from orchestrator.frontends.dynamo import find_component_role
from orchestrator.model.backoff import Backoff
from orchestrator.model.plan import Plan, WorkerPlan
from orchestrator.supervisor.deployment.etcd_client import EtcdClient
from orchestrator.supervisor.deployment.http_client_pool import HttpClientPool

_REGISTRATION_KEY = re.compile(r"v1/(instances|mdc)/([^/]+)/([^/]+)/generate/([0-9a-f]+)")
_INSTANCE_ID_LABEL = re.compile(r'^dynamo_component_\S*[{,]worker_id="([0-9a-f]+)"', re.MULTILINE)
# Older Dynamo has no `worker_id` label, so the scrapes may never identify an owner.
_IDENTIFY_BACKOFF = Backoff(0.25, factor=1.5)
_CARD_READ_ATTEMPTS = 5


def get_counted_role(worker: WorkerPlan) -> str:
    """Frontends count an aggregated worker as a decode worker."""
    return "prefill" if worker.role == "prefill" else "decode"


def count_expected_instances(plan: Plan, *, is_minimum: bool = False) -> Counter[str]:
    """With `is_minimum`, a gateway counts as 1: only etcd shows whether this Dynamo runs one."""
    counts: Counter[str] = Counter()
    for worker in plan.workers:
        counts[get_counted_role(worker)] += 1 if is_minimum and worker.has_gateway else worker.instances
    return counts


class RegistrationWatcher:
    def __init__(self, etcd: EtcdClient, clients: HttpClientPool, plan: Plan) -> None:
        self.instances: dict[str, str] = {}
        """The role of each instance, by its id in hex."""
        self.owners: dict[str, WorkerPlan] = {}
        self._ids_with_card: set[str] = set()
        self._gateway_sizes = {get_counted_role(w): w.instances for w in plan.workers if w.has_gateway}
        self._weights: dict[str, int] = {}
        """The number of planned instances that each instance represents, in the roles that have a gateway."""
        self._engine_ids: dict[str, bytes] = {}
        """The processes of one gateway share this id."""
        self._etcd = etcd
        self._clients = clients
        self._plan = plan
        self._changed = asyncio.Event()
        # An etcd that the job started holds no other job's keys, whatever namespace the recipe chose.
        is_own_etcd = any(probe.kind == "etcd" for step in plan.steps for probe in step.ready)
        self._namespace = None if is_own_etcd or not plan.serving else plan.serving.namespace

    def count_instances(self) -> Counter[str]:
        counts: Counter[str] = Counter()
        for instance_id in self._list_serving_ids():
            counts[self.instances[instance_id]] += self._weights.get(instance_id, 1)
        return counts

    def _count_by_owner(self, ids: Iterable[str]) -> Counter[str]:
        counts: Counter[str] = Counter()
        for instance_id in self.owners.keys() & ids:
            counts[self.owners[instance_id].name] += self._weights.get(instance_id, 1)
        return counts

    def _list_serving_ids(self) -> list[str]:
        # The mocker registers while it still simulates loading, and publishes its model card afterwards. Real
        # engines register once they have loaded, and not all of their ranks have a card.
        needs_card = all(ENGINES[worker.engine].registers_while_loading for worker in self._plan.workers)
        return [instance_id for instance_id in self.instances if instance_id in self._ids_with_card or not needs_card]

    def list_registered_workers(self) -> list[WorkerPlan]:
        """Return the workers whose instances are all known to be registered."""
        counts, expected = self.count_instances(), count_expected_instances(self._plan)
        owned = self._count_by_owner(self._list_serving_ids())
        return [
            worker
            for worker in self._plan.workers
            if owned[worker.name] >= worker.instances
            or counts[get_counted_role(worker)] >= expected[get_counted_role(worker)]
        ]

    async def wait_for_change(self) -> None:
        await self._changed.wait()

    async def watch_registrations(self, on_deregistered: Callable[[str, WorkerPlan | None], None]) -> None:
        """Run until cancelled. `on_deregistered` gets the role of each instance that disappears, and its owner."""
        async with asyncio.TaskGroup() as group:
            group.create_task(self._identify_owners())
            async for keys in self._etcd.watch_keys("v1/"):
                found: dict[str, dict[str, str]] = {"instances": {}, "mdc": {}}
                for match in filter(None, map(_REGISTRATION_KEY.match, keys)):
                    kind, namespace, component, instance_id = match.groups()
                    if (role := find_component_role(component)) and self._namespace in (None, namespace):
                        found[kind][instance_id] = role
                        if kind == "mdc" and role in self._gateway_sizes and instance_id not in self._weights:
                            await self._read_gateway_card(instance_id, role, match.string)
                removed = {
                    instance_id: role
                    for instance_id, role in self.instances.items()
                    if instance_id not in found["instances"]
                }
                self.instances, self._ids_with_card = found["instances"], set(found["mdc"])
                for instance_id, role in removed.items():
                    on_deregistered(role, self.owners.get(instance_id))
                self._notify_change()

    async def deregister_worker(self, worker: WorkerPlan) -> None:
        """Remove the registrations of a worker that has been stopped."""
        # The worker may have died before its instances were identified.
        await self._match_owners(get_counted_role(worker))
        for instance_id in [instance_id for instance_id in self.instances if self.owners.get(instance_id) is worker]:
            del self.instances[instance_id]
            await self._etcd.revoke_lease(int(instance_id, 16))

    async def _read_gateway_card(self, instance_id: str, role: str, card_key: str) -> None:
        """Find out whether the instance is a gateway process, which only its model card shows.

        A Dynamo that is built from a commit, or that the image brings, may predate the gateway.
        """
        for _ in range(_CARD_READ_ATTEMPTS):
            if (card := await self._etcd.read_value(card_key)) is not None:
                engine_id = re.search(GATEWAY_ENGINE_ID_PATTERN, card)
                self._weights[instance_id] = 1 if engine_id else self._gateway_sizes[role]
                if engine_id:
                    self._engine_ids[instance_id] = engine_id[1]
                return

    def _notify_change(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    def _list_unowned_ids(self, role: str) -> list[str]:
        return [
            instance_id
            for instance_id, instance_role in self.instances.items()
            if instance_role == role and instance_id not in self.owners
        ]

    def _list_unmatched_workers(self, role: str) -> list[WorkerPlan]:
        owned = self._count_by_owner(self.instances)
        return [w for w in self._plan.workers if get_counted_role(w) == role and owned[w.name] < w.instances]

    async def _match_owners(self, role: str) -> None:
        """Match instance ids to workers through the workers' metrics. The last unmatched worker owns the rest."""
        urls = {step.name: step.metrics_url for step in self._plan.steps}

        async def read_instance_ids(worker: WorkerPlan, url: str) -> None:
            response = await self._clients.request(url, timeout_s=2)
            for instance_id in set(_INSTANCE_ID_LABEL.findall(response.text)) if response is not None else ():
                self.owners[instance_id] = worker

        if self._list_unowned_ids(role) and len(workers := self._list_unmatched_workers(role)) > 1:
            await asyncio.gather(
                *(read_instance_ids(w, url) for w in workers for name in w.steps if (url := urls[name]))
            )
        # Only a gateway's first process serves metrics on a known port.
        by_engine = {
            engine: self.owners[instance_id]
            for instance_id, engine in self._engine_ids.items()
            if instance_id in self.owners
        }
        self.owners.update(
            {instance_id: by_engine[engine] for instance_id, engine in self._engine_ids.items() if engine in by_engine}
        )
        if len(workers := self._list_unmatched_workers(role)) == 1:
            self.owners.update(dict.fromkeys(self._list_unowned_ids(role), workers[0]))

    async def _identify_owners(self) -> None:
        delays = iter(_IDENTIFY_BACKOFF)
        while True:
            roles = {role for instance_id, role in self.instances.items() if instance_id not in self.owners}
            if not roles:
                delays = iter(_IDENTIFY_BACKOFF)
                await self.wait_for_change()
                continue
            await asyncio.gather(*map(self._match_owners, roles))
            self._notify_change()
            await asyncio.sleep(next(delays))

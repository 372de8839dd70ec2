"""A new engine needs only its plug-in class, a registry entry and its recipe keys."""

import pytest
import yaml

from orchestrator.config.roles import ENGINE_TYPES, EngineSchema
from orchestrator.engines.arguments import format_flags, normalize_flags
from orchestrator.engines.base import EnginePlugin
from orchestrator.engines.errors import PlanError
from orchestrator.engines.registry import ENGINES
from orchestrator.engines.simulation import find_simulation_reason
from orchestrator.engines.specs import CachePolicy, InspectionSpec, ProcessSpec, WorkerSpec
from orchestrator.frontends.dynamo import find_component_role
from tests.support.planning import index_steps, make_agg_roles, make_recipe, parse_argv, plan_recipe, preview_recipe
from tests.support.recipes import check_recipe, find_line_number, write_checkpoint


class ToyEngine(EnginePlugin):
    name = "toy"
    display_name = "Toy"
    inspection = InspectionSpec(package="toy", distribution="toy", recorded_distributions=("toy",))
    flag_aliases = frozendict(tp=("shards",), context=("max-tokens",))
    dynamo_components = ("toy_worker",)
    simulation_patterns = frozendict({"--random-logits": "the logits are random"})

    def build_worker(self, context):
        placement = context.placement
        flags = {
            "model": context.execution.model_directory,
            "peer-port": context.deployment.ports.allocate_port(placement.leader_node),
            **context.role_flags,
            **normalize_flags(context.role.args),
        }
        process = ProcessSpec(
            nodes=placement.nodes,
            gpus=placement.gpus,
            argv=["python3", "-m", "dynamo.toy", *format_flags(flags)],
            instance_count=1,
        )
        return WorkerSpec(processes=[process], cache=CachePolicy(reset_path="/reset"))


@pytest.fixture(autouse=True)
def register_toy_engine(monkeypatch):
    monkeypatch.setitem(ENGINES, "toy", ToyEngine())
    monkeypatch.setitem(ENGINE_TYPES, "toy", EngineSchema())


def test_its_workers_are_planned_behind_dynamo():
    plan = preview_recipe(make_recipe(engine="toy", roles=make_agg_roles(workers=2, args={"shards": 4})))

    first, second = (index_steps(plan)[name] for name in ("agg-0", "agg-1"))
    assert second.argv[:3] == ("python3", "-m", "dynamo.toy")
    assert parse_argv(second.argv).items() >= {"model": ["/model"], "shards": ["4"]}.items()
    assert parse_argv(first.argv)["peer-port"] != parse_argv(second.argv)["peer-port"]
    assert (second.env["CUDA_VISIBLE_DEVICES"], second.after) == ("4,5,6,7", ("etcd",))
    assert (plan.workers[1].engine, plan.workers[1].flush_urls) == ("toy", (f"{second.url}/reset",))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"frontend": {"type": "sglang-router"}}, "cannot serve toy workers"),
        ({"profiling": {"type": "torch"}}, "Toy has no torch profiler"),
    ],
)
def test_what_it_does_not_support_is_rejected(keys, message):
    with pytest.raises(PlanError, match=message):
        plan_recipe(make_recipe(engine="toy", **keys))


def test_the_check_rules_read_its_flags(tmp_path):
    model = {"path": str(write_checkpoint(tmp_path, num_attention_heads=32, max_position_embeddings=4096))}

    def check_args(args):
        text = yaml.safe_dump(make_recipe(engine="toy", model=model, roles=make_agg_roles(args=args)))
        return text, check_recipe(tmp_path, text=text)

    rules = {"gpu-count", "attention-heads", "context-length"}
    _, valid = check_args({"shards": 8, "max-tokens": 2048})
    text, invalid = check_args({"shards": 3, "max-tokens": 512})

    assert not rules & {rule for rule, _ in valid.rules}
    assert rules <= {rule for rule, _ in invalid.rules}
    assert invalid.get_finding("attention-heads")["line"] == find_line_number(text, "shards: 3")


def test_the_supervisor_gets_its_component_and_its_simulation_settings():
    plan = plan_recipe(make_recipe(engine="toy", roles=make_agg_roles(args={"random-logits": True})))

    assert find_component_role("toy_worker") == "decode"
    assert find_simulation_reason(plan, {}) == "the logits are random"

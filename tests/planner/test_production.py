"""InferenceX's production points plan as srtctl launches them, by the rules of the checker that comes with them."""

import json
import lzma
import runpy

from orchestrator.config.cluster_loader import load_cluster
from orchestrator.config.recipes import Rejected, load_text
from orchestrator.model.codec import encode_json
from orchestrator.planner.planning import build_plans
from orchestrator.planner.preview import build_preview, describe_plan
from orchestrator.planner.request import PlanRequest
from tests.support.shared import get_shared_path


def test_every_point_matches(tmp_path):
    """The checker's own command starts a process for each of 200 clusters, so this calls its functions instead."""
    checker = runpy.run_path(str(get_shared_path("recipes/production/check")))
    differences, matched_count = [], 0
    with lzma.open(get_shared_path("recipes/production/cases.jsonl.xz"), "rt") as lines:
        for case in map(json.loads, lines):
            env = {"HOME": str(tmp_path)} | case["environment"]
            cluster_file = tmp_path / f"{case['cluster_name']}.yaml"
            cluster_file.write_text(case["cluster"])
            cluster = load_cluster(str(cluster_file), cwd=tmp_path, env=env)
            request = PlanRequest(env=env, cwd=str(tmp_path))
            (plan,) = build_plans(load_text(case["recipe"], name=case["id"]), cluster, request)
            if isinstance(plan, Rejected):
                found = [plan.error]
            else:
                actual = checker["reduce_plan"](json.loads(encode_json(describe_plan(build_preview(plan, env)))))
                found = list(checker["compare_records"](case["expected"], actual))
            differences += [f"{case['id']}: {difference}" for difference in found]
            matched_count += not found

    assert differences[:20] == []
    assert matched_count == 1588

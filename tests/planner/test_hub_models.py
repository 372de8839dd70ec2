"""Draft models, tokenizers and revisions that engine arguments name."""

import json

import pytest

from orchestrator.engines.errors import PlanError
from orchestrator.model.placeholders import PlaceholderValues
from orchestrator.model.plan import ModelSpec
from orchestrator.planner.binding import bind_placeholders
from tests.support.planning import make_recipe, plan_recipe

DRAFT = ModelSpec(source="hf:team/draft")
PINNED_DRAFT = ModelSpec(source="hf:team/draft", revision="v2")


def plan_with_args(engine, args, decode_args=None, **request):
    role = {"nodes": 1, "workers": 1}
    roles = {"prefill": role | {"args": args}, "decode": role | {"args": decode_args or args}}
    return plan_recipe(make_recipe(engine=engine, roles=roles, model={"path": "hf:team/main"}), **request)


def get_bound_text(plan):
    """All that the workers are told, in their commands and configuration files."""
    binding = PlaceholderValues(
        hosts=(),
        ips=(),
        first_ports=(),
        public_port=8000,
        logs="/logs",
        model="/hub/main",
        extra_models=("/hub/extra",),
        scratch="/scratch",
        slurm_job_id="1",
    )
    bound = bind_placeholders(plan, binding)
    return " ".join([*(argument for step in bound.steps for argument in step.argv), *bound.files.values()])


@pytest.mark.parametrize(
    ("engine", "args", "expected"),
    [
        ("sglang", {"speculative-draft-model-path": "team/draft"}, DRAFT),
        ("sglang", {"speculative_draft_model": "team/draft"}, DRAFT),
        (
            "sglang",
            {"speculative-draft-model-path": "team/draft", "speculative-draft-model-revision": "v2"},
            PINNED_DRAFT,
        ),
        ("sglang", {"tokenizer-path": "team/draft"}, ModelSpec(source="hf:team/draft", weights=False)),
        ("vllm", {"speculative-config": json.dumps({"method": "eagle3", "model": "team/draft"})}, DRAFT),
        ("vllm", {"speculative_config": {"model": "team/draft", "revision": "v2"}}, PINNED_DRAFT),
        ("vllm", {"speculative-config.model": "team/draft"}, DRAFT),
        ("vllm", {"tokenizer-revision": "v2"}, ModelSpec(source="hf:team/main", revision="v2", weights=False)),
        ("trtllm", {"speculative_config": {"speculative_model": "team/draft"}}, DRAFT),
        ("trtllm", {"speculative_config": {"speculative_model_dir": "team/draft"}}, DRAFT),
    ],
)
def test_a_repository_is_downloaded_once_and_both_roles_get_its_path(engine, args, expected):
    plan = plan_with_args(engine, args)
    assert plan.extra_models == (expected,)
    text = get_bound_text(plan)
    assert text.count("/hub/extra") == 2 and "team/draft" not in text


@pytest.mark.parametrize("value", ["/models/draft", "./models/draft", "../draft", "ngram", "s3://bucket/draft"])
def test_a_value_that_is_no_repository_id_reaches_the_engine_unchanged(value):
    config = json.dumps({"model": value})
    plan = plan_with_args("vllm", {"speculative-config": config})
    assert plan.extra_models == () and config in get_bound_text(plan)


def test_a_rehearsal_downloads_no_draft_model():
    plan = plan_with_args("sglang", {"speculative-draft-model-path": "team/draft", "revision": "v2"}, rehearse=True)
    assert (plan.extra_models, plan.model.revision) == ((), None)


def test_the_revision_flag_pins_the_download():
    assert plan_with_args("sglang", {"revision": "v2"}).model.revision == "v2"
    assert plan_with_args("vllm", {"revision": "v2", "code-revision": "v2"}).model.revision == "v2"
    with pytest.raises(PlanError, match="revision is v3, but the model is pinned to revision v2"):
        plan_with_args("sglang", {"revision": "v2"}, {"revision": "v3"})
    with pytest.raises(PlanError, match="code-revision is v3"):
        plan_with_args("vllm", {"code-revision": "v3"})

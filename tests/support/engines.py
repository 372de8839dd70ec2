"""Jobs on real engines, and a model that is small enough for a CPU."""

import json
import shutil

import yaml

from tests.support.jobs import submit_recipe
from tests.support.lab import get_tokenizer_directory, open_cached_directory
from tests.support.shared import CHECKOUT
from tests.support.wait import wait_until

_HIDDEN_SIZE, _INTERMEDIATE_SIZE, _LAYER_COUNT = 128, 256, 2


def generate_tiny_model():
    """Return the directory of a two-layer Llama with random weights and SmolLM2's tokenizer."""
    import numpy
    from safetensors.numpy import save_file

    tokenizer_directory = get_tokenizer_directory()
    with open_cached_directory("tiny-llama") as (directory, is_new):
        if not is_new:
            return directory
        shutil.copytree(tokenizer_directory, directory, ignore=shutil.ignore_patterns(".*"), dirs_exist_ok=True)
        config = json.loads((directory / "config.json").read_text()) | {
            "hidden_size": _HIDDEN_SIZE,
            "intermediate_size": _INTERMEDIATE_SIZE,
            "num_hidden_layers": _LAYER_COUNT,
            "num_attention_heads": 2,
            "num_key_value_heads": 2,
        }
        (directory / "config.json").write_text(json.dumps(config))
        shapes = {"embed_tokens": (config["vocab_size"], _HIDDEN_SIZE), "norm": (_HIDDEN_SIZE,)}
        layer_shapes = {
            **{f"self_attn.{name}_proj": (_HIDDEN_SIZE, _HIDDEN_SIZE) for name in "qkvo"},
            "mlp.gate_proj": (_INTERMEDIATE_SIZE, _HIDDEN_SIZE),
            "mlp.up_proj": (_INTERMEDIATE_SIZE, _HIDDEN_SIZE),
            "mlp.down_proj": (_HIDDEN_SIZE, _INTERMEDIATE_SIZE),
            "input_layernorm": (_HIDDEN_SIZE,),
            "post_attention_layernorm": (_HIDDEN_SIZE,),
        }
        for index in range(_LAYER_COUNT):
            shapes |= {f"layers.{index}.{name}": shape for name, shape in layer_shapes.items()}
        generator = numpy.random.default_rng(0)
        tensors = {
            f"model.{name}.weight": generator.normal(0, 0.2, shape).astype(numpy.float16)
            for name, shape in shapes.items()
        }
        save_file(tensors, directory / "model.safetensors", metadata={"format": "pt"})
    return directory


def load_lab_recipe(engine):
    """Return `topologies/lab-ENGINE.yaml` as a layer that replaces the mocker in `submit`'s base recipe."""
    recipe = yaml.safe_load((CHECKOUT / f"topologies/lab-{engine}.yaml").read_text())
    settings = recipe["engine"] if isinstance(recipe["engine"], dict) else {"type": engine}
    return recipe | {
        "engine": {"speedup_ratio": None} | settings,
        "roles": {"prefill": None, "decode": None} | recipe["roles"],
    }


def submit_on_engine(lab, directory, *layers, tiny_model=True, **options):
    """Submit the shipped recipe of the lab's engine, with `layers` merged over it."""
    base = [load_lab_recipe(lab.topology.engine)]
    if tiny_model:
        # Random weights produce garbage, so the output check has to be waived.
        base.append({"model": {"path": str(generate_tiny_model())}, "policy": {"waive": ["model-output"]}})
    return submit_recipe(lab, directory, *base, *layers, timeout=600, **options)


def build_args_layer(args, roles=("prefill", "decode")):
    """Return a layer that sets engine flags on `roles`. A value of None removes a flag."""
    return {"roles": {role: {"args": args} for role in roles}}


def wait_for_job(job):
    """`job.wait_for_end()`, with a timeout that allows for an engine's start on a busy machine."""
    job.lab.run_cli("wait", job.id, check=False, timeout=900)
    return job.wait_for_end()


def wait_for_endpoint(job):
    """Return the URL of a `manual` job's deployment, once it is ready."""
    wait_until(
        lambda: (report := job.read_report()).get("endpoint") or report["outcome"], timeout_s=900, interval_s=0.5
    )
    return job.wait_for_report(lambda report: report.get("endpoint"))["endpoint"]

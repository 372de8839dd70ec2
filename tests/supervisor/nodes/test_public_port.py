import pytest

from orchestrator.model.plan import BenchmarkPlan, BenchmarkPoint, ContainerMount, ContainerSpec, Step
from orchestrator.model.records import replace
from orchestrator.supervisor.nodes.public_port import requires_default_port
from tests.support.image_cache import build_image_plan


@pytest.mark.parametrize(
    ("command", "env", "expected"),
    [
        ("client --url $SLURMSERVE_URL --osl 8000", {}, False),
        ("client --port ${SRT_FRONTEND_PORT:-8000}", {}, False),
        ("python3 /work/portable.py", {}, False),
        ("python3 /work/portable.py", {"PORT": "8000"}, True),
        ("python3 /work/portable.py", {"METRICS": "http://localhost:8000/metrics"}, True),
        ("python3 /work/fixed.py $SLURMSERVE_URL", {}, True),
        ("client --host $SRT_FRONTEND_HOST --port 8000; echo $SLURMSERVE_URL", {}, True),
        ("a-client-with-its-own-default", {}, True),
    ],
)
def test_the_public_port_moves_only_for_a_command_that_reads_it(tmp_path, command, env, expected):
    (tmp_path / "portable.py").write_text("url = os.environ['SLURMSERVE_URL']")
    (tmp_path / "fixed.py").write_text("url = 'http://localhost:8000'")
    container = ContainerSpec(image="main", mounts=(ContainerMount(source=str(tmp_path), target="/work"),))
    argv = ("bash", "-c", command)
    step = Step(name="s", role="client", nodes=(0,), argv=argv, log="s.out", env=env, container=container)
    point = BenchmarkPoint(name="custom", reader="custom", step=step)
    plan = replace(build_image_plan(), benchmark=BenchmarkPlan(type="custom", node=0, points=(point,)))

    assert requires_default_port(plan, "/") is expected

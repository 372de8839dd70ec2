import subprocess
import sys

from tests.support.shared import CHECKOUT


def test_the_agent_needs_no_third_party_package():
    script = "import orchestrator.supervisor.agent.node_agent, orchestrator.supervisor.agent.stacks"

    subprocess.run([sys.executable, "-S", "-c", script], cwd=CHECKOUT, check=True)

import socket

from orchestrator.supervisor.agent.network import PortClaims


def test_jobs_on_one_node_never_get_the_same_ports():
    jobs = [PortClaims() for _ in range(30)]

    port_ranges = [range(first := job.claim_range(100, set()), first + 100) for job in jobs]

    assert len({port for port_range in port_ranges for port in port_range}) == 3000


def test_a_port_is_refused_while_it_is_in_use_or_claimed():
    first, second = PortClaims(), PortClaims()
    with socket.create_server(("", 0)) as server:
        port = server.getsockname()[1]
        assert not first.claim_port(port)

    assert first.claim_port(port)
    assert not second.claim_port(port)
    first.release_claims()
    assert second.claim_port(port)

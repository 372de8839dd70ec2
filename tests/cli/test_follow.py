import io
from types import SimpleNamespace

from orchestrator.cli.follow import EventPrinter
from orchestrator.cli.views.live import LiveDisplay


def test_a_failure_is_printed_once_even_if_other_events_precede_the_teardown():
    output = io.StringIO()
    printer = EventPrinter(LiveDisplay(output, None))
    failure = "decode-0 exited with status 3."
    for kind, message in (
        ("step_exited", failure),
        ("step_ready", "frontend-0 is ready"),
        ("teardown", f"Stopping all steps. {failure}"),
    ):
        printer.print_event(SimpleNamespace(kind=kind, message=message, time=0))

    assert [line.split(maxsplit=1)[1] for line in output.getvalue().splitlines()] == [
        failure,
        "frontend-0 is ready",
        "Stopping all steps.",
    ]

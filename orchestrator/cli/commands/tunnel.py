"""`slurmserve tunnel`: forwards a local port to a running deployment."""

import asyncio
import contextlib
import threading
from urllib.parse import urlsplit

import click

from orchestrator.cli.connection import complete_job, connect_to_daemon
from orchestrator.cli.output import json_option, print_output, print_stderr
from orchestrator.cli.views.jobs import is_serving
from orchestrator.host.factory import create_host
from orchestrator.model.errors import ConflictError
from orchestrator.model.job import INACTIVE_STATES
from orchestrator.site.tunnel import open_tunnel


@click.command()
@click.argument("job", shell_complete=complete_job)
@click.option(
    "--port", type=click.IntRange(0, 65535), help="Local port. [default: the deployment's port, or any free port]"
)
@json_option
def command(job: str, port: int | None, as_json: bool) -> None:
    """Forward a local port to a job's deployment, until the job ends or Ctrl-C.

    \b
    Examples:
      slurmserve submit recipe.yaml --serve-only
      slurmserve tunnel JOB --port 8000 &
      curl http://127.0.0.1:8000/v1/models
    """
    client = connect_to_daemon()
    view = client.job(job)
    if not is_serving(view) and view.state not in INACTIVE_STATES:
        click.echo(f"Job {view.job} is {view.state}; waiting until its deployment is ready.", err=True)
    while not is_serving(view):
        if view.state in INACTIVE_STATES:
            raise ConflictError(f"job {view.job} is {view.state}, so it serves nothing")
        view = client.job(view.job, after=view.revision, wait_s=30)

    # The blocking client stays on the main thread, which receives SIGINT. The event loop runs on another.
    loop = asyncio.new_event_loop()
    host = create_host(view.ssh)
    endpoint = view.endpoint
    remote = urlsplit(endpoint or "")
    server = loop.run_until_complete(
        open_tunnel(host, remote.hostname or "", remote.port or 80, local_port=port, warn=print_stderr)
    )
    threading.Thread(target=loop.run_forever, daemon=True).start()
    url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
    text = f"{url} leads to job {view.job} at {endpoint}. Ctrl-C closes the tunnel and leaves the job."
    print_output([{"job": view.job, "url": url, "endpoint": endpoint}], text, as_json)
    with contextlib.suppress(KeyboardInterrupt):
        while is_serving(view) and view.endpoint == endpoint:
            view = client.job(view.job, after=view.revision, wait_s=30)
        click.echo(f"The deployment has gone: job {view.job} is {view.state}.", err=True)

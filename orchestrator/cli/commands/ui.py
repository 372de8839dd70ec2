import os
from urllib.parse import urlsplit

import click

from orchestrator.api.token_store import TokenStore
from orchestrator.cli.connection import connect_to_daemon, open_service_directory
from orchestrator.cli.duration import timespan
from orchestrator.cli.output import json_option, print_output
from orchestrator.cli.views.text import format_duration
from orchestrator.model.errors import SlurmserveError
from orchestrator.model.rest import Listener

_WILDCARD_ADDRESSES = ("0.0.0.0", "::")


@click.command()
@click.option("--read-only", is_flag=True, help="Create a URL that cannot cancel or retry jobs.")
@click.option("--expires", type=timespan, default="24h", show_default=True, help="Lifetime of the URL's token.")
@json_option
def command(read_only: bool, expires: float, as_json: bool) -> None:
    """Print the dashboard's URL, and the SSH command that forwards its port.

    Opens a loopback port if the daemon has no TCP port. The URL contains a new token, so keep it secret.

    \b
    Examples:
      slurmserve ui
      slurmserve ui --read-only --expires 7d
    """
    client = connect_to_daemon()
    info = client.info()
    if info.listen_error:
        raise SlurmserveError(info.listen_error, hint="`slurmserve daemon listen 0` selects a free port.")
    address = urlsplit(info.url or client.listen(Listener(address="0")).url or "")
    netloc = f"{info.host}:{address.port}" if address.hostname in _WILDCARD_ADDRESSES else address.netloc
    token = TokenStore(open_service_directory()).create_token(
        f"ui-{os.urandom(3).hex()}", "read" if read_only else "full", lifetime_s=expires
    )
    # Browsers never send the URL fragment, so the token reaches no log or Referer header.
    url = f"{address.scheme}://{netloc}/#token={token}"
    ssh = f"ssh -N -L {address.port}:{netloc} {info.user}@{info.host}"
    text = (
        f"Open this address, which works for {format_duration(expires)}:\n  {url}\n"
        f"From another machine, first run there:\n  {ssh}"
    )
    print_output([{"url": url, "ssh": ssh, "token": token}], text, as_json)

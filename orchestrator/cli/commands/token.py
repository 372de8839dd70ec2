import click

from orchestrator.api.token_store import TokenStore
from orchestrator.cli.connection import open_service_directory
from orchestrator.cli.duration import timespan
from orchestrator.cli.output import json_option, print_output
from orchestrator.cli.views.text import format_styled_table, format_timestamp


@click.group()
def command() -> None:
    """Create and revoke tokens for the daemon's TCP port.

    \b
    Examples:
      slurmserve token create grafana
      slurmserve token create ci --full --expires 90d
      slurmserve token revoke ci
    """


@command.command()
@click.argument("name")
@click.option(
    "--full",
    is_flag=True,
    help="Allow writes, including submitting jobs that run any code as you. [default: read-only]",
)
@click.option("--expires", type=timespan, help="Lifetime, such as 12h or 90d. [default: until revoked]")
@json_option
def create(name: str, full: bool, expires: float | None, as_json: bool) -> None:
    """Print a new token. Only its hash is stored."""
    secret = _open_token_store().create_token(name, "full" if full else "read", lifetime_s=expires)
    print_output([{"name": name, "token": secret}], secret, as_json)


@command.command("list")
@json_option
def list_tokens(as_json: bool) -> None:
    """List the valid tokens."""
    tokens = _open_token_store().list_unexpired()
    records = [{key: getattr(token, key) for key in ("name", "scope", "created_at", "expires_at")} for token in tokens]
    rows = [
        (
            token.name,
            token.scope,
            format_timestamp(token.created_at),
            token.expires_at and format_timestamp(token.expires_at),
        )
        for token in tokens
    ]
    table = format_styled_table(("NAME", "SCOPE", "CREATED", "EXPIRES"), rows)
    print_output(records, table if tokens else "No tokens.", as_json)


@command.command()
@click.argument("name")
def revoke(name: str) -> None:
    """Revoke a token, effective from the next request."""
    _open_token_store().revoke_token(name)


def _open_token_store() -> TokenStore:
    return TokenStore(open_service_directory())

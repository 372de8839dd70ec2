"""The conditions under which a router can pair vLLM workers that use the Mooncake or the MoRI-IO connector."""

lazy from orchestrator.frontends.context import FrontendContext

MOONCAKE = "MooncakeConnector"
MORIIO = "MoRIIOConnector"
NIXL = "NixlConnector"


def uses_connector(context: FrontendContext, connector: str) -> bool:
    return any(connector in endpoint.connectors for endpoint in context.endpoints)


def is_read_mode(context: FrontendContext) -> bool:
    """Whether a MoRI-IO decode worker reads the KV cache. Otherwise prefill writes it."""
    return context.list_servers("prefill")[0].is_read_mode


def _check_both_roles(context: FrontendContext, connector: str) -> None:
    if not context.is_disaggregated:
        hint = "Remove the connector, or use prefill and decode roles."
        raise context.make_error(f"an aggregated worker has no use for {connector}", hint, ("roles", "agg"))
    if endpoint := next((each for each in context.endpoints if connector not in each.connectors), None):
        role = endpoint.placement.role
        raise context.make_error(f"{role} has no {connector}", "Give both roles that connector.", ("roles", role))


def reject_restart(context: FrontendContext, role: str, reason: str) -> None:
    restart = context.deployment.recipe.roles.get_present()[role].restart
    if restart and restart.policy != "never":
        message = f"a {role} worker cannot restart, because {reason}"
        raise context.make_error(message, "Remove `restart`.", ("roles", role, "restart"))


def check_mooncake(context: FrontendContext, *, allows_rank_servers: bool) -> None:
    """`allows_rank_servers` means that the router accepts one prefill server for each data-parallel rank."""
    _check_both_roles(context, MOONCAKE)
    reject_restart(context, "prefill", "the router reads its Mooncake engine id only once")
    args = context.parse_role_args("prefill")
    if args.get_size("dp") > 1 and not (allows_rank_servers and args.is_enabled("data-parallel-external-lb")):
        raise context.make_error(
            f"with {MOONCAKE}, it cannot tell which data-parallel rank of a prefill server has a request's KV cache",
            "Use a `data-parallel-size` of 1, or atomesh with `data-parallel-external-lb: true`.",
            ("roles", "prefill", "args"),
        )


def check_moriio(context: FrontendContext) -> None:
    _check_both_roles(context, MORIIO)
    if len({server.is_read_mode for server in context.list_servers()}) > 1:
        message = f"the `read_mode` of {MORIIO} differs between prefill and decode"
        raise context.make_error(message, "Give both roles the same value.", ("roles", "decode", "args"))

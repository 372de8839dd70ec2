"""The options with which `results` and `report` select the best point."""

import click

goal_option = click.option(
    "--goal",
    "goals",
    multiple=True,
    metavar="MEASURE<=N|MEASURE>=N",
    help="Name the best point that meets this goal, such as 'p99_ttft_ms<=2000'. May be repeated.",
)
price_option = click.option(
    "--price",
    type=click.FloatRange(0, 1e9, min_open=True),
    metavar="PRICE",
    help="Price per GPU-hour, for cost_per_million_tokens. [default: the cluster's price_per_gpu_hour]",
)

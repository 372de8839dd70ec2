"""`slurmserve schema`."""

import json

import click

lazy from orchestrator.config.cluster_model import ClusterConfig
lazy from orchestrator.config.recipe import Recipe
lazy from orchestrator.config.reference import build_json_schema


@click.command("schema")
@click.option("--cluster", "for_cluster", is_flag=True, help="Print the schema of a cluster file instead.")
@click.option("--json", "as_json", is_flag=True, help="Print it on one line.")
def command(for_cluster: bool, as_json: bool) -> None:
    """Print the JSON Schema of a recipe, for an editor.

    \b
    Example:
      slurmserve schema > recipe.schema.json
    Then start a recipe with this line:
      # yaml-language-server: $schema=recipe.schema.json
    """
    schema = build_json_schema(ClusterConfig if for_cluster else Recipe)
    click.echo(json.dumps(schema, indent=None if as_json else 2))

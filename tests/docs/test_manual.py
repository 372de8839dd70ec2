"""The manual's commands parse, its YAML loads, and its links lead somewhere."""

import re
import shlex
from functools import cache
from itertools import pairwise, takewhile

import click
import pytest
import yaml
from markdown_it import MarkdownIt

from orchestrator.cli.command_group import slurmserve
from orchestrator.config.cluster_loader import load_cluster
from orchestrator.config.cluster_model import ClusterConfig
from orchestrator.config.field_schema import get_field_schemas
from orchestrator.config.recipes import RecipeVariant, load_text
from tests.support.planning import make_recipe
from tests.support.shared import CHECKOUT

PAGES = sorted([*CHECKOUT.glob("*.md"), *CHECKOUT.glob("docs/*.md")])
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)

_SHELLS = ("sh", "bash", "console")
_COMMAND = re.compile(r"(?:^|[$&|(] ?|/bin/)slurmserve (?=([a-z-].*))", re.MULTILINE)
# These pages show rules, which have forms of their own.
_RULE_PAGES = ("checks.md", "failures.md")


@cache
def parse_blocks(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text())


def list_spans(page):
    return [span for block in parse_blocks(page) for span in block.children or ()]


def list_code_blocks(page, *languages):
    return [block.content for block in parse_blocks(page) if block.type == "fence" and block.info in languages]


def find_commands(script):
    """The arguments of each slurmserve command, up to the shell's next operator."""
    for line in _COMMAND.findall(script.replace("\\\n", " ")):
        words = shlex.shlex(line, posix=True, punctuation_chars=True)
        words.whitespace_split = True
        yield list(takewhile(lambda word: word.strip("()<>|&;"), words))


def parse_command(words, *, whole, command=slurmserve):
    """Raises as the CLI would, but needs no file to exist. Running text may leave arguments out."""
    context = click.Context(command, **command.context_settings)
    values, rest, _ = command.make_parser(context).parse_args(list(words))
    if isinstance(command, click.Group) and rest:
        _, inner, rest = command.resolve_command(context, rest)
        parse_command(rest, whole=whole, command=inner)
        return
    if rest:
        raise click.UsageError(f"unexpected arguments: {rest}")
    for parameter in command.params if whole and "--help" not in words else ():
        value = values.get(parameter.name)
        if not isinstance(value, str | list | tuple) or not value:
            if parameter.required:
                raise click.MissingParameter(param=parameter)
        elif not isinstance(parameter.type, click.Path | click.File):
            parameter.type_cast_value(context, value)


def find_usage_errors(scripts, *, whole):
    for words in (words for script in scripts for words in find_commands(script)):
        try:
            parse_command(words, whole=whole)
        except click.UsageError as error:
            yield f"{shlex.join(words)}: {error.format_message()}"


def list_anchors(page):
    titles = [text.content for start, text in pairwise(parse_blocks(page)) if start.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize(
    "script",
    [
        "slurmserve submitt a.yaml",
        "slurmserve submit",
        "cd x && slurmserve status --wach",
        "$ slurmserve gc --older-than soon",
        'eval "$(slurmserve lab env now)"',
    ],
)
def test_a_wrong_command_is_noticed(script):
    assert len(list(find_usage_errors([script], whole=True))) == 1


@each_page
def test_commands_parse(page):
    mentions = [span.content for span in list_spans(page) if span.type == "code_inline"]

    assert [
        *find_usage_errors(list_code_blocks(page, *_SHELLS), whole=True),
        *find_usage_errors(mentions, whole=False),
    ] == []


@pytest.mark.parametrize("name", slurmserve.list_commands(None))
def test_help_has_examples_that_parse(name):
    examples = slurmserve.get_command(None, name).help.partition("Example")[2]
    script = "\n".join(map(str.strip, examples.splitlines()))

    assert f" {name}" in script
    assert list(find_usage_errors([script], whole=True)) == []


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if list_code_blocks(page, "yaml") and page.name not in _RULE_PAGES],
    ids=lambda p: p.name,
)
def test_recipes_and_clusters_load(page, tmp_path):
    for text in list_code_blocks(page, "yaml"):
        keys = yaml.safe_load(text)
        if keys.keys() <= get_field_schemas(ClusterConfig).keys():
            (tmp_path / "cluster.yaml").write_text(text)
            assert not load_cluster("cluster.yaml", cwd=tmp_path, env={}).warnings
            if keys.keys() != {"policy"}:
                continue
        whole = text if "schema" in keys else yaml.safe_dump(make_recipe(**keys))
        loaded = list(load_text(whole, name=page.name))
        assert loaded and all(isinstance(found, RecipeVariant) and not found.warnings for found in loaded), loaded


@each_page
def test_links_resolve(page):
    targets = [span.attrs.get("href") or span.attrs.get("src") for span in list_spans(page)]
    broken = []
    for target in (target for target in targets if target and "://" not in target):
        path, _, anchor = target.partition("#")
        file = (page.parent / path).resolve() if path else page
        if not file.exists() or (anchor and anchor not in list_anchors(file)):
            broken.append(target)

    assert broken == []


def test_the_readme_links_to_every_page():
    linked = {span.attrs.get("href") for span in list_spans(CHECKOUT / "README.md")}

    assert {f"docs/{page.name}" for page in CHECKOUT.glob("docs/*.md")} <= linked


@each_page
def test_source_paths_exist(page):
    mentions = (span.content for span in list_spans(page) if span.type == "code_inline")
    paths = [text for text in mentions if re.fullmatch(r"(orchestrator|tests|deploy|topologies)/[\w./-]*", text)]

    assert [path for path in paths if not (CHECKOUT / path).exists()] == []


def test_the_example_engine_is_the_tested_one():
    [example] = list_code_blocks(CHECKOUT / "docs/architecture.md", "python")

    exec(example, {})
    assert example[example.index("class ") :] in (CHECKOUT / "tests/engines/test_toy_engine.py").read_text()

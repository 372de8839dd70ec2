"""Checks the recipe against the packages and argument parsers of its images."""

import re
from collections.abc import Iterator

from orchestrator.checks.config_validation import validate_config
from orchestrator.checks.context import CheckContext, MissingFact, get_declared_versions
from orchestrator.checks.flag_validation import FlagError, PackageInspection, parse_program, validate_flags
from orchestrator.checks.registry import RuleResults, RuleViolation, make_error, make_warning, rule
from orchestrator.config.problems import find_closest_match
from orchestrator.config.yaml_tree import KeyPath
from orchestrator.engines.arguments import normalize_flag_name
from orchestrator.engines.dynamo import DYNAMO_INSPECTION
from orchestrator.frontends.registry import FRONTENDS, list_inspection_specs
from orchestrator.images.errors import ImageError
from orchestrator.images.reference import is_file_reference, normalize_reference
from orchestrator.model.plan import Step

# With these flags, Dynamo's frontend passes unknown flags on to an engine's parser.
_PASSTHROUGH_FLAGS = ("--dyn-chat-processor", "--chat-processor")
_PACKAGE_DIRECTORIES = ("site-packages", "dist-packages")


def _list_checked_steps(context: CheckContext) -> Iterator[tuple[Step, KeyPath, dict[str, str]]]:
    """Yield one step per role, with the path of its `args` block and that block's keys by flag name."""
    for role in context.roles:
        yield role.steps[0], role.locate_arg(), role.args.keys_by_flag
    for step in context.plan.steps:
        if step.role == "frontend":
            yield (step, ("frontend", "args"), {normalize_flag_name(key): key for key in context.recipe.frontend.args})
            return


def _may_replace_code(step: Step) -> bool:
    """Whether the job itself may replace the code that was inspected."""
    mounts = step.container.mounts if step.container else ()
    directories = [
        *_PACKAGE_DIRECTORIES,
        *(path for spec in list_inspection_specs() for path in spec.source_directories),
    ]
    overlaid = any(directory in mount.target for mount in mounts for directory in directories)
    return overlaid or "PYTHONPATH" in step.env or bool(step.container and step.container.setup_script)


def _make_violation(step: Step, keys: KeyPath, message: str, fix: str) -> RuleViolation:
    if _may_replace_code(step):
        return make_warning(keys, f"{message}, unless the setup script, a mount or PYTHONPATH changes that", fix)
    return make_error(keys, message, fix)


def _check_flags(context: CheckContext, *, is_unknown_flag: bool) -> RuleResults:
    for step, block, keys in _list_checked_steps(context):
        command, inspection = parse_program(step.argv), context.get_inspection(step)
        if command is None or inspection is None:
            continue
        name, arguments = command
        if isinstance(inspection, MissingFact):
            yield inspection
            continue
        program = inspection.programs.get(name)
        if program is None or program.error:
            if program and not _is_program_missing(name, program.missing):
                yield MissingFact(f"the parser of {name} could not be loaded without a GPU ({program.error})")
            continue
        has_passthrough = any(argument.startswith(_PASSTHROUGH_FLAGS) for argument in arguments)
        flag_errors: dict[FlagError, None] = dict.fromkeys(validate_flags(program, arguments))
        for flag_error in flag_errors:
            if flag_error.is_unknown_flag == is_unknown_flag and not (is_unknown_flag and has_passthrough):
                key = keys.get(normalize_flag_name(flag_error.flag))
                environment = _describe_environment(step)
                origin = "" if key else ", which slurmserve passes for this recipe"
                message = f"{name} {environment} {flag_error.message}{origin}, so {step.role} exits at once"
                yield _make_violation(step, (*block, key) if key else ("model", "container"), message, flag_error.fix)


def _check_config_files(context: CheckContext, *, is_unknown_key: bool) -> RuleResults:
    """Check the `args` of each engine that takes them as a configuration file."""
    for role in context.real_engine_roles:
        spec, step = role.engine.inspection, role.steps[0]
        inspection = context.get_inspection(step)
        # Another backend, such as AutoDeploy, has another model.
        if not spec.config_model or inspection is None or role.args.values.get("backend", "pytorch") != "pytorch":
            continue
        if isinstance(inspection, MissingFact):
            yield inspection
            continue
        model, root_class = inspection.config_models.get(spec.package), spec.config_model.root_class
        if model is None or root_class not in model.classes:
            reason = f" ({model.error})" if model and model.error else ""
            yield MissingFact(f"the configuration model of {role.engine.display_name} could not be read{reason}")
            continue
        for error in validate_config(model, root_class, role.args.values):
            if error.is_unknown_key == is_unknown_key:
                keys = (*role.locate_arg(), *error.keys)
                message = f"{role.engine.display_name} {_describe_environment(step)} {error.message}"
                if error.is_certain:
                    yield _make_violation(step, keys, f"{message}, so {role.name} exits at once", error.fix)
                else:
                    yield make_warning(keys, f"{message}, so {role.name} may exit at once", error.fix)


def _describe_environment(step: Step) -> str:
    return "in this image" if step.container else "on this cluster"


def _is_program_missing(program: str, missing: str) -> bool:
    """Whether the missing module is the program or its engine, and not a library that needs a GPU."""
    module = program.split()[0]
    if module in FRONTENDS and FRONTENDS[module].has_native_build:
        return False
    program_modules = {module, *module.split(".")} | {
        spec.package for spec in list_inspection_specs() if any(each.name == program for each in spec.programs)
    }
    return missing in program_modules


@rule("image-reference")
def check_image_reference(context: CheckContext) -> RuleResults:
    for image in context.plan.images.values():
        try:
            normalize_reference(image.reference)
        except ImageError as image_error:
            yield make_error(
                ("model", "container"), f"{image_error.where} {image_error.what}".strip(), image_error.hint
            )
    name = context.recipe.model.container
    if re.fullmatch(r"[\w.-]+", name) and any(image.reference == name for image in context.plan.images.values()):
        message = f"`{name}` is not an image alias of this cluster, so it means docker.io/library/{name}:latest"
        match = find_closest_match(name, context.cluster.containers, cutoff=0.8)
        fix = f"Did you mean `{match}`? If not, add" if match else "Add"
        fix += " it to the cluster's `containers`, or name an image with its tag."
        yield make_warning(("model", "container"), message, fix)
    if context.plan.required_images and context.cluster.runtime == "none":
        message = f"cluster {context.cluster.cluster} has no container runtime, so it cannot run an image"
        yield make_error(
            ("model", "container"), message, "Use an alias whose value is `none`, or submit with --rehearse."
        )


@rule("unknown-flag")
def check_unknown_flags(context: CheckContext) -> RuleResults:
    yield from _check_flags(context, is_unknown_flag=True)
    yield from _check_config_files(context, is_unknown_key=True)


@rule("flag-value")
def check_flag_values(context: CheckContext) -> RuleResults:
    yield from _check_flags(context, is_unknown_flag=False)
    yield from _check_config_files(context, is_unknown_key=False)


@rule("missing-package")
def check_missing_package(context: CheckContext) -> RuleResults:
    for role in context.real_engine_roles:
        step, engine = role.steps[0], role.engine.name
        inspection = context.get_inspection(step)
        is_lab = context.cluster.fake_gpus and step.container is None and role.engine.runs_on_cpu
        # By version, not by import: the lab's SGLang environment has a stub package named vllm.
        if (
            is_lab
            and isinstance(inspection, PackageInspection)
            and role.engine.inspection.distribution not in inspection.versions
        ):
            yield _make_violation(
                step, ("engine",), f"the lab has no {engine}", f"Run `slurmserve lab up --engine {engine}`."
            )
            return
    for step, _, _ in _list_checked_steps(context):
        command, inspection = parse_program(step.argv), context.get_inspection(step)
        if command and isinstance(inspection, MissingFact):
            yield inspection
        elif command and isinstance(inspection, PackageInspection):
            program = inspection.programs.get(command[0])
            if program and _is_program_missing(command[0], program.missing):
                is_dynamo = program.missing.startswith(DYNAMO_INSPECTION.package)
                fix = "Set `dynamo.install: true`." if is_dynamo and step.container else "Use an image that has it."
                message = f"{command[0]} cannot start: No module named '{program.missing}'"
                yield _make_violation(step, ("model", "container"), message, fix)


@rule("identity")
def check_identity(context: CheckContext) -> RuleResults:
    declared = context.recipe.identity
    if declared is None or not context.roles or context.plan.rehearsal:
        return
    step, fix = context.roles[0].steps[0], "Correct `identity`, or what the recipe runs."
    inspection = context.get_inspection(step)
    for package, (key, expected) in get_declared_versions(context.recipe).items():
        actual = context.get_version(step, package)
        if not isinstance(inspection, PackageInspection) and actual in (None, expected):
            yield inspection or MissingFact("the packages outside a container are not known")
        elif actual is None:
            yield MissingFact(f"the image does not report the version of {key}")
        elif expected.removeprefix("v") not in (actual, actual.partition("+")[0]):
            yield make_warning(
                ("identity", "frameworks", key), f"`identity` says {key} {expected}, but {actual} would run", fix
            )
    if declared.model and (expected_revision := declared.model.revision):
        if context.model_revision is None:
            yield MissingFact("the model's revision is not known")
        elif not context.model_revision.startswith(expected_revision) and len(expected_revision) >= 7:
            message = f"`identity` says revision {expected_revision}, but the model is at {context.model_revision}"
            yield make_warning(("identity", "model", "revision"), message, fix)
    source = context.plan.model.source if context.plan.model else ""
    if (
        declared.model
        and declared.model.repo
        and source.startswith("hf:")
        and source[3:].lower() != declared.model.repo.lower()
    ):
        yield make_warning(
            ("identity", "model", "repo"), f"`identity` says {declared.model.repo}, but {source[3:]} would run", fix
        )
    reference = context.plan.images[step.container.image].reference if step.container else "/"
    image = declared.container and declared.container.image
    if image and not is_file_reference(reference) and _get_name_and_tag(image) != _get_name_and_tag(reference):
        yield make_warning(
            ("identity", "container", "image"), f"`identity` says {image}, but {reference} would run", fix
        )


def _get_name_and_tag(reference: str) -> str:
    """Return an image's name and tag without the registry, which may be a mirror."""
    return reference.partition("@")[0].replace("#", "/").rpartition("/")[2]

"""Derived images, built with real pip and git in real containers, from a minimal Dynamo."""

import inspect
import json
import subprocess
from pathlib import Path

import pytest

from orchestrator.images import dynamo
from orchestrator.images.errors import ImageError
from orchestrator.model.plan import DynamoInstallSpec, ImageSpec, Step
from tests.support.image_cache import build_image_plan, read_image_file
from tests.support.images import (
    build_layer,
    build_python_layer,
    build_shell_layer,
    get_site_packages,
    write_squash_file,
)


def write_wheel(directory, name, version, module, text, requires=()):
    """This function's source is also the test repository's build backend, so a build downloads nothing."""
    import zipfile

    stem = f"{name}-{version}"
    files = {
        f"dynamo/{module}.py": text,
        f"{stem}.dist-info/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
        f"{stem}.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    files[f"{stem}.dist-info/METADATA"] += "".join(f"Requires-Dist: {name}\n" for name in requires)
    files[f"{stem}.dist-info/RECORD"] = "".join(f"{path},,\n" for path in files)
    with zipfile.ZipFile(f"{directory}/{stem}-py3-none-any.whl", "w") as wheel:
        for path, content in files.items():
            wheel.writestr(path, content)
    return f"{stem}-py3-none-any.whl"


class DynamoRepository:
    """Laid out like Dynamo's. The runtime that it builds holds the text of its Cargo.toml."""

    def __init__(self, directory):
        self.directory = directory
        self.url = f"file://{directory}"
        self.bindings = directory / "lib/bindings/python"
        self.bindings.mkdir(parents=True)
        for package_directory, name, module, text in (
            (directory, "ai_dynamo", "other", "''"),
            (self.bindings, "ai_dynamo_runtime", "runtime", "repr(open('Cargo.toml').read())"),
        ):
            (package_directory / "pyproject.toml").write_text(
                '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
            )
            (package_directory / "backend.py").write_text(
                inspect.getsource(write_wheel)
                + f"def build_wheel(out, *_, **__): return write_wheel(out, '{name}', '9.0', '{module}', {text})"
            )
        self.run_git("init", "-q", "-b", "main")

    def run_git(self, *arguments):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        return subprocess.check_output(["git", "-C", self.directory, *identity, *arguments], text=True).strip()

    def create_commit(self, tokenizers):
        (self.bindings / "Cargo.toml").write_text(f'tokenizers = "{tokenizers}"\nserde = "1"\n')
        self.run_git("add", ".")
        self.run_git("commit", "-qm", tokenizers)
        return self.run_git("rev-parse", "HEAD")


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """The build tools are stubs, which the test repository's build never calls."""
    tools = {f"bin/{name}": "#!/bin/sh\necho libclang\n" for name in ("cargo", "protoc", "ldconfig")}
    path = tmp_path_factory.mktemp("base") / "python.sqsh"
    metadata_files = {"etc/environment": "PATH=/usr/local/bin:/bin\n"}
    return str(write_squash_file(path, build_shell_layer(), build_python_layer(), build_layer(tools | metadata_files)))


@pytest.fixture
def configs(cache):
    cache.env |= {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": "/configs"}
    (cache.directory / "configs/patches").mkdir(parents=True)
    return cache.directory / "configs"


def test_a_release_is_installed_once_and_the_result_is_inspected(cache, configs, base):
    for name, module in (("ai_dynamo", "other"), ("ai_dynamo_runtime", "runtime")):
        write_wheel(configs, name, "1.1.0", module, "")
    spec = ImageSpec(reference=base, dynamo=DynamoInstallSpec(kind="pypi", value="1.1.0"))

    image = cache.prepare_image(spec)

    assert (image.dynamo, image.versions["ai-dynamo"]) == ("1.1.0", "1.1.0")
    assert image.digest.startswith("derived:")
    assert image.base_digest.startswith("file:")
    assert json.loads(Path(image.inspection).read_text())["versions"] == image.versions
    with pytest.raises(ImageError, match=r"adding Dynamo 7\.7 failed: .*ai-dynamo-runtime==7\.7"):
        cache.prepare_image(ImageSpec(reference=base, dynamo=DynamoInstallSpec(kind="wheel", value="7.7")))
    assert (len(cache.list_names("entries")), cache.list_names("tmp")) == (2, [])
    assert not [*cache.directory.glob("xdg_data_home/enroot/*"), *cache.directory.glob("apptainer_tmpdir/*")]

    for program in ("unsquashfs", "enroot", "apptainer"):
        cache.install_shim(program, "exit 1")
    assert cache.prepare_image(spec) == image


def test_dynamo_is_installed_with_the_recipes_pip_settings(cache, configs, base):
    for name, module in (("ai_dynamo", "other"), ("ai_dynamo_runtime", "runtime")):
        write_wheel(configs / "patches", name, "1.1.0", module, "")
    env = {"PIP_FIND_LINKS": "/configs/patches"}
    worker = Step(name="agg-0", role="agg", worker=0, nodes=(0,), argv=(), log="log", env=env)
    spec = ImageSpec(reference=base, dynamo=DynamoInstallSpec(kind="pypi", value="1.1.0"))

    assert cache.prepare_plan(build_image_plan(main=spec, steps=(worker,))).images["main"].dynamo == "1.1.0"


def test_a_wheel_gets_its_dependencies_but_never_replaces_torch(cache, configs, base):
    for version in ("2.0+cu130", "3.0"):
        write_wheel(configs, "torch", version, "torch", version)
    write_wheel(configs, "redis", "6.2", "redis", "needed")
    for version, torch in (("1.8.0.dev1", "torch"), ("1.9.0.dev1", "torch>=3")):
        write_wheel(configs, "ai_dynamo_runtime", version, "runtime", "")
        write_wheel(configs, "ai_dynamo", version, "other", "", requires=("redis", torch))
    script = configs / "engine.sh"
    script.write_text("python3 -m pip install torch==2.0")

    def derive_image(version):
        source = DynamoInstallSpec(kind="wheel", value=version)
        return cache.prepare_image(ImageSpec(reference=base, dynamo=source, baked_script=str(script)))

    image = derive_image("1.8.0.dev1")
    modules = [read_image_file(image, f"{get_site_packages()}/dynamo/{name}.py") for name in ("redis", "torch")]
    assert modules == ["needed", "2.0+cu130"]
    with pytest.raises(ImageError, match=r"(?s)Dynamo 1\.9\.0\.dev1 failed: .*torch are never replaced"):
        derive_image("1.9.0.dev1")


def test_a_branch_is_built_at_its_commit_with_its_patches(cache, configs, base):
    repository = DynamoRepository(cache.directory / "dynamo")
    first = repository.create_commit("old")
    source = DynamoInstallSpec(kind="rev", value="main", git=repository.url, patches=('serde = { git = "a&\\\\1" }',))
    spec = ImageSpec(reference=base, dynamo=source)

    image = cache.prepare_image(spec)

    assert image.dynamo == first
    built = read_image_file(image, f"{get_site_packages()}/dynamo/runtime.py")
    assert built == repr(f'tokenizers = "old"\n{source.patches[0]}\n')

    repository.directory.rename(cache.directory / "away")
    prepared = cache.prepare_plan(build_image_plan(main=spec))
    assert prepared.images["main"] == image
    assert f"using commit {first}" in prepared.notes[0]

    (cache.directory / "away").rename(repository.directory)
    second = repository.create_commit("new")
    cache.install_shim("git", '[[ $* = *fetch* ]] && { echo "fatal: $*"; exit 1; }; real "$@"')
    with pytest.raises(ImageError, match=f"fetching Dynamo {second} failed"):
        cache.prepare_image(spec)


def test_an_edited_router_plugin_gives_another_image(cache, configs, base):
    repository = DynamoRepository(cache.directory / "dynamo")
    repository.create_commit("1")
    manifest = '[dependencies]\ndynamo-worker-selection-policy-catalog = { path = "../../catalog", optional = true }\n'
    (repository.bindings / "Cargo.toml").write_text(manifest)
    repository.run_git("commit", "-qam", "catalog")
    (configs / "Cargo.toml").write_text('[package]\nname = "my-policy"\n')
    source = DynamoInstallSpec(kind="rev", value=repository.run_git("rev-parse", "HEAD"), git=repository.url)
    spec = ImageSpec(reference=base, dynamo=source, router_plugin=str(configs))

    image = cache.prepare_image(spec)

    assert 'package = "my-policy"' in read_image_file(image, f"{get_site_packages()}/dynamo/runtime.py")
    cache.install_shim("git", "exit 1")
    assert cache.prepare_image(spec) == image
    (configs / "lib.rs").write_text("// edited")
    with pytest.raises(ImageError, match="fetching Dynamo"):
        cache.prepare_image(spec)


def test_tags_pull_requests_and_the_top_of_the_tree_become_commits(tmp_path):
    repository = DynamoRepository(tmp_path)
    tagged = repository.create_commit("1")
    repository.run_git("tag", "-am", "a release", "v1.0")
    proposed = repository.create_commit("2")
    repository.run_git("update-ref", "refs/pull/7/head", proposed)
    repository.run_git("branch", "feature/v1.0")
    top = repository.create_commit("3")

    def resolve_ref(kind, value=""):
        source = DynamoInstallSpec(kind=kind, value=value, git=repository.url)
        assert dynamo.is_mutable_ref(source)
        return dynamo.resolve_commit(source, {"PATH": "/usr/bin:/bin"}, "HTTP/1.1").value

    assert resolve_ref("rev", "v1.0") == tagged
    assert resolve_ref("rev", "refs/pull/7/head") == resolve_ref("rev", "pull/7/head") == proposed
    assert resolve_ref("top_of_tree") == top
    assert not dynamo.is_mutable_ref(DynamoInstallSpec(kind="rev", value=top))
    with pytest.raises(ImageError, match="has no branch, tag or ref named v2"):
        resolve_ref("rev", "v2")


def test_a_baked_script_is_keyed_by_its_content(cache, configs, proxy):
    script = configs / "patches/fix.sh"
    spec = ImageSpec(reference=proxy.shell, baked_script=str(configs / "fix.sh"))
    with pytest.raises(ImageError, match="no such setup script"):
        cache.prepare_image(spec)
    cache.env["HF_TOKEN"] = "planted-token"
    digests = []
    for word in ("one", "two", "one"):
        script.write_text(f'echo {word} >> /configs/runs; echo "{word} $OF_IMAGE $(id -u)$HF_TOKEN" > /bin/fixed')
        image = cache.prepare_image(spec)
        assert read_image_file(image, "bin/fixed") == f"{word} a b 0\n"
        digests.append(image.digest)

    assert digests[0] == digests[2] != digests[1]
    assert (configs / "runs").read_text().split() == ["one", "two"]
    assert proxy.layers_sent == 1
    script.write_text("echo 'error: no such patch'; exit 3")
    with pytest.raises(ImageError, match=r"adding fix\.sh failed: error: no such patch"):
        cache.prepare_image(spec)

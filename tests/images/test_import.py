"""Importing from a real registry with the real runtimes."""

import base64
import json
import os
import platform
import shutil
import stat
import subprocess
from pathlib import Path

import pytest

from orchestrator.images.errors import ImageError
from tests.support.image_cache import ImageCacheHarness, build_image_plan, read_image_file
from tests.support.images import build_layer, build_shell_layer, find_runtime_bin, write_squash_file
from tests.support.registry import (
    BASIC,
    DOCKER,
    FOREIGN,
    NATIVE,
    OCI,
    PASSWORD,
    TOKEN,
    USER,
    DockerRegistry,
    RegistryProxy,
)


def test_an_image_is_imported_once_and_a_hit_runs_no_program(cache, proxy, registry):
    mask = os.umask(0o077)
    try:
        cache.root.mkdir()
        cache.root.chmod(0o755)
        assert cache.find_cached(build_image_plan(main=proxy.shell)).images == {}
        image = cache.prepare_image(proxy.shell)
    finally:
        os.umask(mask)

    assert (image.digest, image.architecture, image.workdir) == (registry.shell, platform.machine(), "/srv")
    assert read_image_file(image, "etc/group") == "root:x:0:\n"
    assert ("a b" in image.env.get("OF_IMAGE", "")) == (cache.cluster.runtime == "apptainer")
    assert [stat.S_IMODE(path.stat().st_mode) for path in (Path(image.path), Path(image.path).parent)] == [0o644, 0o755]
    assert cache.list_names("tmp") == cache.list_names("runs") == []

    for program in ("unsquashfs", "enroot", "apptainer"):
        cache.install_shim(program, "exit 1")
    proxy.requests.clear()
    assert cache.prepare_image(f"docker://{proxy.address}#test/shell:1") == image
    assert cache.prepare_image(f"{proxy.shell}@{registry.shell}") == image
    assert cache.find_cached(build_image_plan(main=proxy.shell)).images == {"main": image}
    assert proxy.requests == ["HEAD /v2/test/shell/manifests/1"]


def test_a_moved_tag_is_a_new_image_and_an_unreachable_registry_falls_back_to_the_last_digest(cache, proxy, registry):
    name = f"{proxy.address}/test/moving:latest"
    images = []
    for build in ("monday", "tuesday"):
        digest = registry.push_image("test/moving:latest", [build_shell_layer(), build_layer({"build": build})])
        images.append(cache.prepare_image(name))
        assert (images[-1].digest, read_image_file(images[-1], "build")) == (digest, build)
    assert read_image_file(images[0], "build") == "monday"

    proxy.status = 404
    with pytest.raises(ImageError, match=f"(?s)404.*The cache still has .*@{digest}"):
        cache.prepare_image(name)
    proxy.status = 429
    assert cache.prepare_image(name) == images[1]
    proxy.close()
    prepared = cache.prepare_plan(build_image_plan(main=name))
    assert prepared.images["main"] == images[1]
    (note,) = prepared.notes
    assert "cannot be reached" in note
    assert digest in note
    with pytest.raises(ImageError, match="cannot be reached") as error_info:
        cache.prepare_image(proxy.shell)
    assert error_info.value.transient


def test_the_compute_nodes_architecture_is_chosen_and_a_missing_one_refused(cache, proxy, registry):
    types = OCI if cache.cluster.runtime == "apptainer" else DOCKER
    digests = {
        architecture: registry.push_image(
            f"test/multi:{architecture}", [build_shell_layer()], architecture=architecture, types=types
        )
        for architecture in (FOREIGN, NATIVE)
    }
    index = registry.push_index("test/multi:both", digests, types=types)
    registry.push_index("test/multi:one", {FOREIGN: digests[FOREIGN]}, types=types)

    assert cache.prepare_image(f"{proxy.address}/test/multi:both").digest == digests[NATIVE]
    assert cache.prepare_image(f"{proxy.address}/test/multi@{index}").digest == digests[NATIVE]
    for tag in ("one", FOREIGN):
        with pytest.raises(ImageError, match=f"has no {NATIVE} image, only {FOREIGN}"):
            cache.prepare_image(f"{proxy.address}/test/multi:{tag}")

    # This image claims the other architecture, and holds this machine's programs.
    cache.configure(architecture={"arm64": "aarch64", "amd64": "x86_64"}[FOREIGN])
    with pytest.raises(ImageError, match=f"is built for {platform.machine()}"):
        cache.prepare_image(f"{proxy.address}/test/multi:both")
    assert len(cache.list_names("entries")) == 1


def test_a_users_squash_file_is_validated_once_and_stays_in_place(cache):
    metadata_files = {"etc/environment": 'A="b c"\nPATH=/bin\n', "etc/rc": 'cd "/srv" && exec "$@"\n'}
    path = write_squash_file(cache.directory / "own.sqsh", build_shell_layer(), build_layer(metadata_files))
    image = cache.prepare_image(str(path))
    assert (image.path, image.workdir) == (str(path), "/srv")
    assert image.env == ({"A": "b c", "PATH": "/bin"} if cache.cluster.runtime == "apptainer" else {})

    shim = cache.install_shim("unsquashfs", "exit 1")
    assert cache.prepare_image(str(path)) == image
    shim.unlink()

    original = path.read_bytes()
    for content, expected_message in (
        (original[: len(original) // 2], "is truncated"),
        (original[:-40_000] + bytes(40_000), "is damaged"),
        (bytes(2 << 20), "is not a squash file"),
    ):
        path.write_bytes(content)
        with pytest.raises(ImageError, match=f"{path}: {expected_message}"):
            cache.prepare_image(str(path))
    path.write_bytes(original)
    assert cache.prepare_image(str(path)).digest != image.digest

    cache.run_cli("prune", "--all")
    assert (cache.list_names("entries"), path.read_bytes()) == ([], original)
    assert "no such image file" in cache.run_cli("import", cache.directory / "typo.sqsh", status=1).stderr


def test_a_sif_file_serves_apptainer_and_is_refused_for_pyxis(tmp_path, proxy):
    cache, sif = ImageCacheHarness(tmp_path), tmp_path / "own.sif"
    pull = [find_runtime_bin("apptainer") / "apptainer", "pull", "--no-https", sif, f"docker://{proxy.shell}"]
    subprocess.run(pull, env=cache.env | {"PATH": f"{pull[0].parent}:{cache.env['PATH']}"}, check=True)

    prepared = cache.prepare_plan(build_image_plan(main=str(sif)))

    # No note means that a command ran in it.
    assert (prepared.images["main"].offset > 0, prepared.notes) == (True, ())
    cache.configure(runtime="pyxis")
    with pytest.raises(ImageError, match="is a SIF file"):
        cache.prepare_image(str(sif))


@pytest.fixture(scope="module")
def private_registry(tmp_path_factory):
    server = DockerRegistry(tmp_path_factory.mktemp("private"), login=True)
    server.push_image("test/shell:1", [build_shell_layer()])
    yield server
    server.close()


@pytest.mark.parametrize("scheme", ["basic", "bearer"])
def test_a_login_works_and_shows_in_no_argv_and_no_file(cache, scheme, registry, private_registry):
    proxy = RegistryProxy(private_registry if scheme == "basic" else registry)
    proxy.requires_token, proxy.token_host = scheme == "bearer", "localhost"
    name = f"{proxy.address}/test/shell:1"
    with pytest.raises(ImageError, match=r"(?s)401.*\.credentials"):
        cache.prepare_image(name)

    if scheme == "basic":
        login = Path(cache.env["XDG_CONFIG_HOME"], "enroot/.credentials")
        text = f"# mine\r\nmachine 127.0.0.1 login {USER} password $THE_KEY\r\n"
        cache.env["THE_KEY"] = PASSWORD
    else:
        login = Path(cache.env["HOME"], ".docker/config.json")
        auth = base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()
        text = json.dumps({"auths": {"other.example": {"auth": "eDp5"}, f"http://{proxy.address}/v2/": {"auth": auth}}})
    login.parent.mkdir()
    login.write_text(text)
    for program in ("enroot", "apptainer", "curl"):
        cache.install_shim(program, f'echo {program} "$@" >> {cache.directory}/argv; real "$@"')
    proxy.layer_status = 500
    with pytest.raises(ImageError) as failure:
        cache.prepare_image(name)
    proxy.layer_status = None
    cache.prepare_image(name)
    proxy.close()

    login.unlink()
    shutil.rmtree(cache.root / "entries")
    written = [path.read_bytes() for path in cache.directory.rglob("*") if path.is_file()]
    assert proxy.address in (cache.directory / "argv").read_text()
    assert list(cache.root.glob("runs/*/log"))
    for text in (*written, str(failure.value).encode(), *map(str.encode, cache.progress)):
        assert not any(secret.encode() in text for secret in (PASSWORD, TOKEN, BASIC.split()[1]))

"""A router plug-in is linked into a checkout that is laid out like Dynamo's, and built with real Cargo."""

import shutil
import subprocess

import pytest

from orchestrator.images.errors import ImageError
from orchestrator.images.router_plugin import hash_crate, link_crate

BINDINGS_DEPENDENCIES = """
dynamo-kv-router = { path = "../../router/kv-router" }
dynamo-worker-selection-policy-catalog = { path = "../../router-plugins/catalog", optional = true }
[features]
custom-policy = ["dep:dynamo-worker-selection-policy-catalog"]
[workspace]
"""


def write_crate(directory, name, source, dependencies=""):
    (directory / "src").mkdir(parents=True)
    (directory / "src/lib.rs").write_text(source)
    package = f'[package]\nname = "{name}"\nversion = "0.1.0"\nedition = "2021"\n'
    (directory / "Cargo.toml").write_text(f"{package}[dependencies]\n{dependencies}")
    return directory


@pytest.fixture
def checkout(tmp_path):
    root = tmp_path / "dynamo"
    write_crate(root / "lib/router/kv-router", "dynamo-kv-router", "pub const WEIGHT: u8 = 41;")
    write_crate(root / "lib/router-plugins/catalog", "catalog", "pub const POLICY: u8 = 0;")
    source = "const _: () = assert!(dynamo_worker_selection_policy_catalog::POLICY == 42);"
    write_crate(root / "lib/bindings/python", "bindings", source, BINDINGS_DEPENDENCIES)
    return root


@pytest.mark.skipif(not shutil.which("cargo"), reason="needs cargo")
@pytest.mark.parametrize(
    "dependency",
    [
        'dynamo-kv-router = { git = "https://example.invalid/dynamo", features = [\n] }\n',
        '[dependencies.dynamo-kv-router]\npath = "/elsewhere"\n\n[lib]\npath = "src/lib.rs"\n',
    ],
    ids=["inline", "table"],
)
def test_the_bindings_are_built_with_the_plugin_and_the_checkouts_own_router(tmp_path, checkout, dependency):
    crate = write_crate(
        tmp_path / "mine", "my-policy", "pub const POLICY: u8 = dynamo_kv_router::WEIGHT + 1;", dependency
    )

    link_crate(crate, hash_crate(crate), checkout)

    argv = ["cargo", "check", "--offline", "--features", "custom-policy"]
    result = subprocess.run(argv, cwd=checkout / "lib/bindings/python", capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert dependency in (crate / "Cargo.toml").read_text()


def test_the_digest_follows_the_sources_and_not_the_build_outputs(tmp_path, checkout):
    crate = write_crate(tmp_path / "mine", "my-policy", "// first")
    digest = hash_crate(crate)
    write_crate(crate / "target", "output", "")
    assert hash_crate(crate) == digest

    (crate / "src/lib.rs").write_text("// second")
    with pytest.raises(ImageError, match="was modified before its image was built"):
        link_crate(crate, digest, checkout)


def test_a_missing_crate_or_catalog_is_named(tmp_path, checkout):
    with pytest.raises(ImageError, match=r"absent: has no readable Cargo\.toml"):
        hash_crate(tmp_path / "absent")

    crate = write_crate(tmp_path / "mine", "my-policy", "")
    (checkout / "lib/bindings/python/Cargo.toml").write_text("[dependencies]\n")
    with pytest.raises(ImageError, match="has no catalog of router plug-ins"):
        link_crate(crate, hash_crate(crate), checkout)

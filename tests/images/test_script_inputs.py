"""A baked image is built again when a file that its script reads has changed."""

import pytest

from orchestrator.images.remote_call import build_cache_settings
from orchestrator.images.resolution import ArtifactRequirements, get_versions
from orchestrator.model.plan import ImageSpec
from tests.support.image_cache import ImageCacheHarness
from tests.support.images import build_layer, write_squash_file

FILES = ("patches/fix.patch", "patches/inner.sh", "wheels/a.whl", "log", "unrelated.sh")


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("patch -p1 </configs/patches/fix.patch >>/configs/log", {"patches/fix.patch"}),
        ('git apply "$(dirname "$0")/fix.patch"', {"patches/fix.patch"}),
        ("pip install /configs/wheels/*.whl", {"wheels/a.whl"}),
        ("pip install --find-links=/configs/wheels a", {"wheels/a.whl"}),
        ("bash /configs/patches/inner.sh", {"patches/inner.sh", "patches/fix.patch"}),
        ("# unlike unrelated.sh\ncd /configs; ls * /tmp/*", set()),
    ],
)
def test_the_digest_depends_on_the_files_that_the_script_names(tmp_path, script, expected):
    cache, configs = ImageCacheHarness(tmp_path, "none"), tmp_path / "configs"
    for name in FILES:
        (configs / name).parent.mkdir(parents=True, exist_ok=True)
        (configs / name).write_text("cat fix.patch" if name.endswith("inner.sh") else "")
    (configs / "patches/bake.sh").write_text(script)
    base = write_squash_file(tmp_path / "base.sqsh", build_layer({"etc/hostname": ""}))
    image = ImageSpec(reference=str(base), baked_script=str(configs / "bake.sh"))
    needs = ArtifactRequirements(settings=build_cache_settings(cache.cluster), images={"main": image})

    def changes_digest(name):
        before = get_versions(needs, {})
        with (configs / name).open("a") as file:
            file.write("\n")
        return get_versions(needs, {}) != before

    assert set(filter(changes_digest, FILES)) == expected

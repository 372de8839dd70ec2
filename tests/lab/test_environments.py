"""Installing the lab's environments with the real uv, from a wheel that the test builds."""

import shutil
import subprocess
import zipfile

import pytest

from orchestrator.lab import engines
from orchestrator.lab.environments import EnvironmentSpec, install_environment
from orchestrator.lab.machine import LabError
from orchestrator.model.records import replace

SPEC = EnvironmentSpec(
    name="example",
    python=">=3.11",
    requirements=("example",),
    excludes=("gpu-kernels",),
    extra_files={"stub/module.py": "value = 2\n"},
)


@pytest.fixture(autouse=True)
def offline_index(tmp_path, monkeypatch):
    """The only available package is `example`, which requires the missing `gpu-kernels`."""
    with zipfile.ZipFile(tmp_path / "example-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("example.py", "value = 1\n")
        metadata = "Metadata-Version: 2.1\nName: example\nVersion: 1\nRequires-Dist: gpu-kernels\n"
        wheel.writestr("example-1.dist-info/METADATA", metadata)
        wheel.writestr("example-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr("example-1.dist-info/RECORD", "")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "a cache"))
    monkeypatch.setenv("UV_FIND_LINKS", str(tmp_path))
    monkeypatch.setenv("UV_OFFLINE", "1")


def test_an_environment_is_installed_once_and_again_when_its_interpreter_is_gone():
    messages = []
    bin_directory = install_environment(SPEC, messages.append)
    assert install_environment(SPEC, messages.append) == bin_directory
    assert len(messages) == 1

    shutil.rmtree(bin_directory)
    install_environment(SPEC, messages.append)

    script = "import example, stub.module; print(example.value, stub.module.value)"
    assert subprocess.check_output([bin_directory / "python3", "-c", script], text=True) == "1 2\n"


@pytest.mark.parametrize(
    ("changes", "expected"), [({"excludes": ()}, "gpu-kernels"), ({"python": "==3.99"}, "Install a Python ==3.99")]
)
def test_a_failed_install_names_its_cause_and_is_not_reused(changes, expected):
    for _ in range(2):
        with pytest.raises(LabError, match=expected):
            install_environment(replace(SPEC, **changes))


def test_a_missing_shared_library_names_its_package_before_any_download(monkeypatch):
    libraries = {"libc.so.6": "libc6", "libabsent.so.1": "libabsent1"}
    engine = replace(engines.LAB_ENGINES["sglang"], system_libraries=libraries)
    monkeypatch.setitem(engines.LAB_ENGINES, "sglang", engine)

    with pytest.raises(LabError, match=r"apt-get install libabsent1$"):
        engines.install_programs("sglang")

    assert not engine.environment.directory.exists()

"""Small real images, made from this machine's own programs, and the runtimes that run them."""

import io
import os
import re
import shutil
import subprocess
import sys
import tarfile
import zipfile
from functools import cache
from pathlib import Path

import pytest

from tests.support.lab import install_dynamo
from tests.support.shared import CHECKOUT

RUNTIMES = ("apptainer", "pyxis")
_PROGRAMS = "bash dash cat chmod cp env false grep id ls mkdir mktemp printenv rm sleep timeout touch true uname"
_PLUGIN_DIRECTORIES = (
    "/usr/local/lib/slurm",
    "/usr/lib64/slurm",
    *map(str, Path("/usr/lib").glob("*-linux-gnu/slurm")),
)
_EXCLUDED_STDLIB_PACKAGES = (
    "test",
    "site-packages",
    "idlelib",
    "tkinter",
    "turtledemo",
    "lib2to3",
    "ensurepip",
    "pydoc_data",
)


def find_runtime_bin(runtime):
    """Return the directory with `apptainer` or `enroot`. Skip the test if there is none."""
    if runtime == "apptainer":
        program = shutil.which("apptainer", path=f"{CHECKOUT}/.cache/apptainer/bin:{os.environ['PATH']}")
    else:
        prefix = os.environ.get("SLURMSERVE_TEST_PYXIS")
        program = shutil.which("enroot", path=f"{prefix}/bin" if prefix else None)
    if program is None:
        pytest.skip(
            "Apptainer is not installed"
            if runtime == "apptainer"
            else "enroot is not installed; SLURMSERVE_TEST_PYXIS names a prefix with enroot and Pyxis"
        )
    return Path(program).parent


def build_plugstack(runtime, directory):
    """Return the plugstack.conf line that a lab needs for `runtime`."""
    if runtime != "pyxis":
        return ""
    for location in (find_runtime_bin(runtime).parent / "lib/slurm", *map(Path, _PLUGIN_DIRECTORIES)):
        if (location / "spank_pyxis.so").exists():
            return f"required {location}/spank_pyxis.so runtime_path={directory}/pyxis"
    return pytest.skip("Pyxis is not installed")


def create_private_env(directory):
    """Return variables that confine the runtimes' state and credential lookup to `directory`."""
    names = (
        "HOME",
        "TMPDIR",
        "APPTAINER_TMPDIR",
        "XDG_DATA_HOME",
        "XDG_CACHE_HOME",
        "XDG_CONFIG_HOME",
        "XDG_RUNTIME_DIR",
    )
    env = {name: str(Path(directory, name.lower())) for name in names}
    for path in env.values():
        os.makedirs(path, exist_ok=True)
    return env


def build_layer(files):
    """Return a tar file. A value is text, bytes or ("link", target). A name that ends in / is a directory."""
    buffer, directories = io.BytesIO(), set()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        for name, content in files.items():
            path = Path(name.lstrip("/"))
            for directory in (*reversed(path.parents[:-1]), *([path] if name.endswith("/") else [])):
                if directory not in directories:
                    directories.add(directory)
                    entry = tarfile.TarInfo(str(directory))
                    entry.type, entry.mode = tarfile.DIRTYPE, 0o755
                    tar.addfile(entry)
            entry = tarfile.TarInfo(str(path))
            entry.mode = 0o755
            if isinstance(content, tuple):
                entry.type, entry.linkname = tarfile.SYMTYPE, content[1]
                tar.addfile(entry)
            elif not name.endswith("/"):
                data = content.encode() if isinstance(content, str) else content
                entry.size = len(data)
                tar.addfile(entry, io.BytesIO(data))
    return buffer.getvalue()


def read_shared_libraries(*binaries):
    """Map the path of each system library that `binaries` link to, to its content."""
    listed = subprocess.run(["ldd", *binaries], capture_output=True, text=True).stdout
    paths = {os.path.normpath(path) for path in re.findall(r"\s(/\S+) \(0x", listed)}
    return {path: Path(path).read_bytes() for path in sorted(paths)}


@cache
def build_shell_layer():
    """bash and a few tools: about 7 MB."""
    programs = {name: shutil.which(name, path="/usr/bin:/bin") for name in _PROGRAMS.split()}
    return build_layer(
        {
            **{f"bin/{name}": Path(path).read_bytes() for name, path in programs.items()},
            **read_shared_libraries(*programs.values()),
            "bin/sh": ("link", "dash"),
            "usr/bin/env": ("link", "/bin/env"),
            "etc/passwd": "root:x:0:0:root:/root:/bin/sh\n",
            "etc/group": "root:x:0:\n",
            **dict.fromkeys(("tmp/", "var/tmp/", "root/", "srv/"), ""),
        }
    )


@cache
def get_python_path(interpreter, name):
    """Return the sysconfig path `name` of `interpreter`."""
    code = f"import sysconfig; print(sysconfig.get_path({name!r}))"
    return Path(subprocess.check_output([interpreter, "-I", "-c", code], text=True).strip())


@cache
def build_python_layer(interpreter=sys.executable):
    """`interpreter` as `python3`, with the standard library and pip: about 50 MB."""
    python, stdlib = Path(interpreter).resolve(), get_python_path(interpreter, "stdlib").resolve()
    files = {}
    for directory, names, contents in os.walk(stdlib):
        names[:] = [name for name in names if name not in _EXCLUDED_STDLIB_PACKAGES and not name.startswith("config-")]
        paths = (Path(directory, name) for name in contents if not name.endswith(".pyc") and "test" not in name)
        files |= {str(path): path.read_bytes() for path in paths if path.is_file()}
    files |= read_shared_libraries(python, *stdlib.glob("lib-dynload/*.so"))
    for wheel in (*stdlib.glob("ensurepip/_bundled/pip-*.whl"), *Path("/usr/share/python-wheels").glob("pip-*"))[:1]:
        with zipfile.ZipFile(wheel) as archive:
            files |= {f"{get_site_packages(interpreter)}/{name}": archive.read(name) for name in archive.namelist()}
    return build_layer({**files, str(python): python.read_bytes(), "usr/local/bin/python3": ("link", str(python))})


@cache
def get_site_packages(interpreter=sys.executable):
    """Return the site-packages path of `interpreter` in the image."""
    code = "import site; print(site.getsitepackages()[0])"
    return subprocess.check_output([Path(interpreter).resolve(), "-I", "-c", code], text=True).strip()


def read_dynamo_libraries():
    """Return the system libraries that Dynamo's wheels link to."""
    packages = get_python_path(install_dynamo() / "python3", "purelib")
    found = read_shared_libraries(*packages.glob("dynamo/*.so"), *packages.glob("zmq/backend/cython/*.so"))
    return {path: data for path, data in found.items() if not path.startswith(str(packages))}


def write_squash_file(path, *layers, directories=None):
    """Write a squash file from tar `layers`. `directories` maps paths in the image to local directories."""
    root = Path(f"{path}.root")
    root.mkdir()
    for data in layers:
        subprocess.run(["tar", "-x", "-C", root], input=data, check=True)
    for name, source in (directories or {}).items():
        shutil.copytree(source, root / name.lstrip("/"), dirs_exist_ok=True)
    options = ["-all-root", "-quiet", "-no-progress", "-noI", "-noD", "-noF", "-no-duplicates"]
    subprocess.run(["mksquashfs", root, path, *options], check=True, capture_output=True)
    shutil.rmtree(root)
    return Path(path)

"""Times the digest of a mounted directory, which `--resume` and reuse compare, beside `find`.

python benchmarks/input_scan.py [FILE_COUNT ...]
"""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from orchestrator.daemon.inputs.trees import TreeScanSpec, compute_tree_digest

FILE_BYTES = 4096


def time_call(function: Callable[[], object]) -> float:
    started_at = time.perf_counter()
    function()
    return time.perf_counter() - started_at


def measure_tree(root: Path, file_count: int) -> None:
    for index in range(file_count):
        directory = root / f"package_{index // 50}"
        directory.mkdir(exist_ok=True)
        (directory / f"module_{index}.py").write_bytes(b"#" * FILE_BYTES)
    # The digests of files that are newer than this are not cached.
    time.sleep(2)
    tree = TreeScanSpec(path=str(root), has_outputs=True)
    first_s, *later_s = (time_call(lambda: compute_tree_digest(tree)) for _ in range(6))
    find = ["find", str(root), "-printf", "%s %T@\n"]
    find_s = min(time_call(lambda: subprocess.run(find, stdout=subprocess.DEVNULL, check=True)) for _ in range(3))
    print(
        f"{file_count:>7} files: first {first_s:.2f} s, later {statistics.median(later_s):.2f} s,"
        f" find {find_s:.2f} s  {compute_tree_digest(tree).problem}"
    )


for argument in sys.argv[1:] or ("5000", "100000"):
    with tempfile.TemporaryDirectory() as temporary:
        measure_tree(Path(temporary), int(argument))

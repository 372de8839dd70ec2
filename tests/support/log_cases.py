"""Failure cases written as text: several logs in one block, with the expected line marked.

Most are modelled on public bug reports against SGLang, vLLM, TensorRT-LLM, Dynamo, their libraries, enroot
and Slurm. The method is tuned on them, so they guard against regressions and do not measure its accuracy.

    #### name | retry            starts a case; `none` in place of a retry means that nothing failed
    == n1_prefill_w0.out         starts a log
    >> text                      an expected line; any marked line is accepted
    @part                        the lines of that part of parts.txt
    @frames PREFIX               a few frames of a traceback, each after the prefix

`<CR>` and `<ESC>` stand for those characters. Unless a case says `alone`, it also gets the logs of the
part `around`, apart from those that it has itself.
"""

import re
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

CASES_DIRECTORY = Path(__file__).parents[1] / "diagnosis" / "cases"
_PARTS = CASES_DIRECTORY / "parts.txt"
_FRAMES = (
    '  File "/opt/engine/runner.py", line 412, in run',
    "    result = self.worker.step(batch, timeout=timeout)",
    "             ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^",
    '  File "/opt/engine/layers.py", line 88, in step',
    '    raise error_type(f"failed: {reason}")',
)


@dataclass
class LogCase:
    name: str
    retry: str
    logs: dict[str, list[str]] = field(default_factory=dict)
    expected_lines: set[tuple[str, int]] = field(default_factory=set)

    def write_logs(self, directory):
        for name, lines in self.logs.items():
            text = "\n".join(lines).replace("<CR>", "\r").replace("<ESC>", "\x1b")
            (directory / name).write_text(text + "\n", newline="")
        return directory


@cache
def _read_blocks(path):
    _, *pieces = re.split(r"^#### (.*)\n", path.read_text(), flags=re.MULTILINE)
    return {title: body.rstrip("\n").split("\n") for title, body in zip(pieces[::2], pieces[1::2], strict=True)}


def expand_macros(lines):
    parts = _read_blocks(_PARTS)
    for line in lines:
        if line.startswith("@frames"):
            prefix = line.removeprefix("@frames").strip()
            yield from (f"{prefix} {frame}" if prefix else frame for frame in _FRAMES)
        elif line.startswith("@"):
            yield from expand_macros(parts[line[1:]])
        else:
            yield line


def load_cases():
    files = (path for path in sorted(CASES_DIRECTORY.glob("*.txt")) if path != _PARTS)
    for title, body in (block for path in files for block in _read_blocks(path).items()):
        name, retry, *flags = (word.strip() for word in title.split("|"))
        case = LogCase(name, retry)
        for line in expand_macros(body if "alone" in flags else ["@around", *body]):
            if line.startswith("== "):
                log = line[3:]
                case.logs[log] = []
                continue
            case.logs[log].append(line.removeprefix(">> "))
            if line.startswith(">> "):
                case.expected_lines.add((log, len(case.logs[log])))
        yield case

"""The importer process: `python -m orchestrator.images.importer RUN_DIRECTORY [--detach]`.

It holds the entry locks itself, so the import completes even if the daemon that started it exits.
"""

import os
import signal
import sys
import traceback
from pathlib import Path
from types import FrameType

from orchestrator.host.files import replace_file
from orchestrator.images import models
from orchestrator.images.errors import ImageError, SerializedImageError, convert_os_errors
from orchestrator.images.import_session import ImportSession
from orchestrator.images.records import ImportRequest, ModelTask
from orchestrator.images.remote_call import prepend_tool_path
from orchestrator.images.run_directory import ImportOutcome, ImportRunDirectory
from orchestrator.images.store import CacheStore
from orchestrator.model.codec import decode_json, encode_json
from orchestrator.model.secrets import SecretRedactor
lazy from orchestrator.images.image_builder import build_image


def run_import(run_directory: ImportRunDirectory, *, on_login: bool) -> ImportOutcome:
    request = decode_json(run_directory.request_file.read_bytes(), ImportRequest)
    task, env = request.task, prepend_tool_path(request.settings, os.environ)
    try:
        with (
            convert_os_errors(),
            ImportSession(task.name, CacheStore(Path(request.root)), run_directory.progress_file, env) as session,
        ):
            if isinstance(task, ModelTask):
                models.download_model(task, session)
            else:
                build_image(task, request.settings, session, on_login=on_login)
    except ImageError as error:
        hint = f"{error.hint} The log is {run_directory.log_file}.".strip()
        return ImportOutcome(
            fault=SerializedImageError(SecretRedactor(env)(error.what), error.where or task.name, hint, error.transient)
        )
    return ImportOutcome()


def _exit_on_signal(signal_number: int, _: FrameType | None) -> None:
    """Exit by raising SystemExit, so that workspaces and containers are removed."""
    signal.signal(signal_number, signal.SIG_IGN)
    sys.exit(128 + signal_number)


def _run_detached(run_directory: ImportRunDirectory) -> None:
    """Run the import in a forked child with its own session.

    The parent waits and prints the outcome, because an outcome file could not be written to a full disk.
    """
    reader, writer = os.pipe()
    if os.fork():
        os.close(writer)
        with open(reader, "rb") as pipe:
            sys.stdout.buffer.write(b"\n" + pipe.read())
        return
    os.close(reader)
    os.setsid()
    log = os.open(run_directory.log_file, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    for source, target in ((os.open(os.devnull, os.O_RDONLY), 0), (log, 1), (log, 2)):
        os.dup2(source, target)
    try:
        os.write(writer, encode_json(run_import(run_directory, on_login=True)))
    except BrokenPipeError:
        pass
    except Exception:
        traceback.print_exc()


def main(directory: str, *options: str) -> None:
    run_directory = ImportRunDirectory(Path(directory))
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    signal.signal(signal.SIGTERM, _exit_on_signal)
    if "--detach" in options:
        _run_detached(run_directory)
        return
    outcome = run_import(run_directory, on_login=False)
    replace_file(run_directory.outcome_file, encode_json(outcome))
    sys.exit(1 if outcome.fault else 0)


if __name__ == "__main__":
    main(*sys.argv[1:])

"""The init process of one lab machine. It runs as a script, and uses only the standard library.

    init_process.py HOSTNAME HOSTS_FILE COMMAND...

With a host name, it is PID 1 of new network, host name, mount and PID namespaces. With an empty one, it
is a subreaper, so that orphaned descendants can still be found. It prints its PID, starts the command on
SIGUSR1, stops it on SIGUSR2, and runs until it is killed.
"""

import ctypes
import os
import signal
import socket
import sys

# LabMachine looks for this line in the log, which a lab of an earlier release may have written.
EXIT_MESSAGE = "keeper: the command has exited"

_MS_BIND, _MS_REC, _MS_SLAVE = 0x1000, 0x4000, 0x80000
_PR_SET_CHILD_SUBREAPER = 36
_SIGNALS = {signal.SIGCHLD, signal.SIGUSR1, signal.SIGUSR2}

_libc = ctypes.CDLL(None, use_errno=True)


def _call_libc(function: str, *arguments: object) -> None:
    if getattr(_libc, function)(*arguments):
        raise OSError(ctypes.get_errno(), f"{function}: {os.strerror(ctypes.get_errno())}")


def _mount_filesystem(source: str, target: str, filesystem_type: bytes | None, flags: int) -> None:
    _call_libc("mount", os.fsencode(source), os.fsencode(target), filesystem_type, ctypes.c_ulong(flags), None)


def _enter_namespaces(hostname: str, hosts_file: str) -> None:
    os.unshare(os.CLONE_NEWNS | os.CLONE_NEWUTS | os.CLONE_NEWNET)
    socket.sethostname(hostname)
    _mount_filesystem("none", "/", None, _MS_REC | _MS_SLAVE)
    _mount_filesystem("proc", "/proc", b"proc", 0)
    _mount_filesystem(hosts_file, "/etc/hosts", None, _MS_BIND)
    if os.path.exists("/etc/resolv.conf"):
        # No name server is reachable from here. With none configured, a lookup fails immediately.
        _mount_filesystem("/dev/null", "/etc/resolv.conf", None, _MS_BIND)


def _supervise_command(command: list[str]) -> None:
    child = 0
    while True:
        received = signal.sigwait(_SIGNALS)
        try:
            while exited_pid := os.waitpid(-1, os.WNOHANG)[0]:
                if exited_pid == child:
                    child = 0
                    print(EXIT_MESSAGE, flush=True)
        except ChildProcessError:
            pass
        if received == signal.SIGUSR1 and not child:
            child = os.posix_spawn(
                command[0], command, os.environ, setsigmask=(), setsigdef=(signal.SIGPIPE, signal.SIGXFSZ)
            )
        elif received == signal.SIGUSR2 and child:
            os.kill(child, signal.SIGTERM)


def main(hostname: str, hosts_file: str, *command: str) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    if hostname:
        os.unshare(os.CLONE_NEWPID)
    if os.fork():
        os._exit(0)
    pid = os.readlink("/proc/self")
    if hostname:
        _enter_namespaces(hostname, hosts_file)
    else:
        _call_libc("prctl", _PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    for descriptor in range(3, 256):
        if os.path.exists(f"/proc/self/fd/{descriptor}"):
            os.set_inheritable(descriptor, False)
    print(pid, flush=True)
    os.dup2(2, 1)
    _supervise_command(list(command))


if __name__ == "__main__":
    main(*sys.argv[1:])

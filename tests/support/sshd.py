"""A real sshd on loopback, behind a relay with which tests can drop connections or traffic."""

import contextlib
import getpass
import select
import socket
import subprocess
import threading
from pathlib import Path

import pytest

from orchestrator.lab import programs


class SshServer:
    """Each connection is served by `sshd -i`. With `home` as HOME, a client reaches it as `login`, and as
    `inner` through `login`."""

    def __init__(self, directory):
        self.home = directory
        self.connection_count = 0
        self.is_refusing = False
        self.is_dropping_traffic = False
        self._program = programs.find_program("sshd") or pytest.skip("needs openssh-server")
        self._clients = []
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self._write_config(directory / ".ssh")
        self._threads = [threading.Thread(target=self._accept_connections)]
        self._threads[0].start()

    def drop_connections(self):
        """Break every open connection."""
        for connection in self._clients:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._threads[0].join()
        self._listener.close()
        self.drop_connections()
        for thread in self._threads:
            thread.join()

    def _write_config(self, directory):
        directory.mkdir(parents=True)
        with contextlib.suppress(PermissionError):
            Path("/run/sshd").mkdir(exist_ok=True)  # root's sshd confines itself there
        for key in ("host_key", "id_ed25519"):
            subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", directory / key], check=True)
        self.remote_home = self.home / "remote"
        self.remote_home.mkdir()
        self.known_hosts = directory / "known_hosts"
        self.known_hosts.write_text(f"[127.0.0.1]:{self.port} {(directory / 'host_key.pub').read_text()}")
        self.authorized_keys = (directory / "id_ed25519.pub").rename(directory / "authorized_keys")
        self._config = directory / "sshd_config"
        self._config.write_text(
            f"HostKey {directory}/host_key\nAuthorizedKeysFile {self.authorized_keys}\nStrictModes no\n"
            "PasswordAuthentication no\nKbdInteractiveAuthentication no\nSubsystem sftp internal-sftp\n"
            f"MaxSessions 4\nSetEnv HOME={self.remote_home}\n"
        )
        (directory / "config").write_text(
            "Host inner\n  ProxyJump login\n"
            f"Host login inner\n  HostName 127.0.0.1\n  Port {self.port}\n  User {getpass.getuser()}\n"
        )

    def _accept_connections(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                if self.is_refusing:
                    client.close()
                    continue
                self.connection_count += 1
                self._clients.append(client)
                self._threads.append(threading.Thread(target=self._relay_traffic, args=(client,)))
                self._threads[-1].start()

    def _relay_traffic(self, client):
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        relay_socket, server_socket = socket.socketpair()
        with server_socket, open(self.home / "sshd.log", "a") as log:
            argv = [self._program, "-i", "-e", "-f", self._config]
            server = subprocess.Popen(argv, stdin=server_socket, stdout=server_socket, stderr=log)
        with client, relay_socket, contextlib.suppress(OSError):
            while True:
                source = select.select([client, relay_socket], [], [])[0][0]
                if not (data := source.recv(1 << 16)):
                    break
                if not self.is_dropping_traffic:
                    (relay_socket if source is client else client).sendall(data)
        server.wait()

"""Serves `/metrics` in Prometheus's text format."""

import threading
from collections.abc import Callable, Iterable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

_LABEL_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})


def format_sample(name: str, value: float, /, **labels: object) -> str:
    pairs = ",".join(f'{key}="{str(text).translate(_LABEL_ESCAPES)}"' for key, text in labels.items())
    return f"{name}{{{pairs}}} {value}" if pairs else f"{name} {value}"


def serve_metrics(port: int, read_lines: Callable[[], Iterable[str]]) -> None:
    """Serve until the process is terminated. `read_lines` is called for each scrape, by one thread at a time."""
    lock = threading.Lock()

    class MetricsHandler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def do_GET(self) -> None:
            if self.path.partition("?")[0] != "/metrics":
                self.send_error(HTTPStatus.NOT_FOUND)
                return
            with lock:
                body = "".join(f"{line}\n" for line in read_lines()).encode(errors="replace")
            self.send_response(HTTPStatus.OK)
            self.send_header("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, format: str, *args: object) -> None:
            """Do not log each scrape."""

    ThreadingHTTPServer(("", port), MetricsHandler).serve_forever()

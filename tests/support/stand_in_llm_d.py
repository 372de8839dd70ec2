"""Stands in for llm-d's `epp` and `pd-sidecar`, which are not packaged. It runs on the Python that has gRPC.

The flags, the metric and the two routing headers are those of llm-d-router 1.1.0.
"""

import argparse
import itertools
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import grpc
import yaml
from envoy.service.ext_proc.v3 import external_processor_pb2, external_processor_pb2_grpc

OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def parse_flags(*names):
    parser = argparse.ArgumentParser()
    for name in names:
        parser.add_argument(f"--{name}", required=True)
    return parser.parse_args()


def serve_http(port, handle_request):
    class ProxyHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_chunks(*handle_request(self, None))

        def do_POST(self):
            if self.headers["Content-Length"]:
                body = self.rfile.read(int(self.headers["Content-Length"]))
            else:
                sizes = iter(lambda: int(self.rfile.readline(), 16), 0)
                body = b"".join(self.rfile.read(size + 2)[:-2] for size in sizes)
                self.rfile.readline()
            self.send_chunks(*handle_request(self, body))

        def send_chunks(self, content_type, chunks):
            self.send_response(200)
            self.send_header("Content-Type", content_type)
            self.end_headers()
            self.wfile.writelines(chunks)

    server = ThreadingHTTPServer(("", int(port)), ProxyHandler, bind_and_activate=False)
    server.socket.bind(server.server_address)
    server.socket.listen(128)
    server.serve_forever()


def run_sidecar():
    flags = parse_flags("port", "model-server-port", "kv-connector", "secure-proxy")

    def handle_request(request, body):
        if request.path == "/health":
            return "text/plain", []
        if body and (prefill_address := request.headers["x-prefiller-host-port"]):
            OPENER.open(f"http://{prefill_address}{request.path}", body).read()
        response = OPENER.open(f"http://127.0.0.1:{flags.model_server_port}{request.path}", body)
        return response.headers["Content-Type"], response

    serve_http(flags.port, handle_request)


class EndpointPicker(external_processor_pb2_grpc.ExternalProcessorServicer):
    def __init__(self, addresses_by_header):
        self.addresses_by_header = {name: itertools.cycle(each) for name, each in addresses_by_header.items() if each}

    def Process(self, requests, context):
        for request in requests:
            kind, response = request.WhichOneof("request"), external_processor_pb2.ProcessingResponse()
            message = getattr(response, kind)
            message.SetInParent()
            if kind == "request_headers":
                for name, addresses in self.addresses_by_header.items():
                    header = message.response.header_mutation.set_headers.add().header
                    header.key, header.raw_value = name, next(addresses).encode()
            elif kind.endswith("_body"):
                streamed, chunk = message.response.body_mutation.streamed_response, getattr(request, kind)
                streamed.body, streamed.end_of_stream = chunk.body, chunk.end_of_stream
            yield response


def is_scrapable(address):
    try:
        return OPENER.open(f"http://{address}/metrics", timeout=5).status == 200
    except OSError:
        return False


def run_epp():
    names = "pool-name pool-namespace config-file grpc-port grpc-health-port metrics-port secure-serving"
    flags = parse_flags(*names.split())
    config = yaml.safe_load(Path(flags.config_file).read_text())
    [discovery] = [
        each for each in config["plugins"] if each.get("name") == config["dataLayer"]["discovery"]["pluginRef"]
    ]
    endpoints = yaml.safe_load(Path(discovery["parameters"]["path"]).read_text())["endpoints"]
    roles = {f"{each['address']}:{each['port']}": each["labels"]["llm-d.ai/role"] for each in endpoints}
    picker = EndpointPicker(
        {
            "x-prefiller-host-port": [address for address, role in roles.items() if role == "prefill"],
            "x-gateway-destination-endpoint": [address for address, role in roles.items() if role != "prefill"],
        }
    )
    server = grpc.server(ThreadPoolExecutor(64))
    external_processor_pb2_grpc.add_ExternalProcessorServicer_to_server(picker, server)
    server.add_insecure_port(f"0.0.0.0:{flags.grpc_port}")
    server.start()

    def handle_request(request, body):
        ready_count = sum(map(is_scrapable, roles))
        return "text/plain", [f'llm_d_epp_ready_endpoints{{name="{flags.pool_name}"}} {ready_count}\n'.encode()]

    serve_http(flags.metrics_port, handle_request)


if __name__ == "__main__":
    {"epp": run_epp, "pd-sidecar": run_sidecar}[Path(sys.argv[0]).name]()

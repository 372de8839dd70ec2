"""Each script that runs inside an image, run on Python 3.10 with nothing but the standard library."""

import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from orchestrator import in_image
from orchestrator.images.inspection import build_inspection_arguments

SCRIPTS = Path(in_image.__file__).parent
OLDEST_VERSION = "3.10"


@pytest.fixture(scope="module")
def python():
    # pyenv's shim for a version runs only when that version is selected.
    env = os.environ | {"PYENV_VERSION": OLDEST_VERSION}
    argv = [sys.executable, "-m", "uv", "python", "find", "--no-project", "--system", OLDEST_VERSION]
    found = subprocess.run(argv, env=env, capture_output=True, text=True)
    if found.returncode:
        pytest.skip(f"Python {OLDEST_VERSION} is not installed; run `uv python install {OLDEST_VERSION}`")
    return found.stdout.strip()


@pytest.fixture
def run_python(python, tmp_path):
    """Runs in `tmp_path`, which holds the image's packages and programs, and returns the output."""

    def run_python(*arguments):
        env = {"PYTHONPATH": str(tmp_path), "PATH": f"{tmp_path}:{os.defpath}"}
        argv = [python, "-B", "-S", *arguments]
        done = subprocess.run(argv, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run_python


class CompletionHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["content-length"]))
        self.server.paths.append(self.path)
        self.send_response(200 if self.path in ("/v1/completions", "/v1/chat/completions") else 404)
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [{"text": "#### 4", "finish_reason": "stop"}]}).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), CompletionHandler) as server:
        server.paths, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        yield server
        server.shutdown()


def write_files(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)


def test_every_script_has_a_test():
    assert [path.name for path in SCRIPTS.glob("[!_]*.py") if f"test_{path.stem}" not in globals()] == []


def test_inspect_script(run_python, tmp_path):
    parser = """import argparse
def prepare_server_args(argv):
    parser = argparse.ArgumentParser()
    parser.add_argument("--tp-size", type=int)
    return parser.parse_args(argv)
"""
    metadata = "Name: sglang\nVersion: 0.5.8\n"
    write_files(tmp_path, {"sglang/srt/server_args.py": parser, "sglang-0.5.8.dist-info/METADATA": metadata})

    found = json.loads(run_python(SCRIPTS / "inspect_script.py", *build_inspection_arguments("-")))

    assert found["versions"] == {"sglang": "0.5.8"}
    flag = found["programs"]["sglang.launch_server"]["parsers"][0]["flags"][-1]
    assert (flag["names"], flag["kind"]) == (["--tp-size"], "int")


def test_engine_encoding(run_python, tmp_path):
    encoding = "def encode_messages(messages, **_): return '<user>' + messages[-1]['content'] + '<reply>'"
    write_files(tmp_path, {"sglang/srt/entrypoints/openai/encoding_dsv4.py": encoding})
    name = "sa_bench_tokenizers.sglang_deepseek_v4.SGLangDeepseekV4Tokenizer"

    frame = json.loads(run_python("-c", (SCRIPTS / "engine_encoding.py").read_text(), name, "/model"))

    assert (frame["before"], frame["after"]) == ("<user>", "<reply>")


def test_few_shot_gsm8k(run_python, tmp_path, server):
    rows = (json.dumps({"question": "How many?", "answer": f"#### {count}"}) for count in (1, 4, 5))
    write_files(tmp_path, {"rows.jsonl": "\n".join(rows)})
    options = "--out out --model m --data rows.jsonl --num-shots 1 --num-threads 2 --max-tokens 8 --repeat 1"

    run_python(SCRIPTS / "few_shot_gsm8k.py", "--url", server.url, *options.split())

    result = json.loads((tmp_path / "out/gsm8k.json").read_text())
    assert (result["score"], result["requests"], result["errors"]) == (0.5, 2, [])


def test_score_with_sglang(run_python, tmp_path):
    evaluation = f"""open("{tmp_path}/raw.json", "w").write('{{"score": 0.25}}')
print("Bad Request Error\\nWriting results to {tmp_path}/raw.json")
"""
    write_files(tmp_path, {"sglang/test/run_eval.py": evaluation})
    options = "--out out --tokenizer . -- --eval-name mmlu --model team/m"

    run_python(SCRIPTS / "score_with_sglang.py", *options.split())

    result = json.loads((tmp_path / "out/mmlu_team_m.json").read_text())
    assert result == {"score": 0.25, "errors": ["Bad Request Error"]}


def test_replay_trace(run_python, tmp_path, server):
    write_files(tmp_path, {"aiperf": '#!/bin/sh\necho "$@"', "trace.jsonl": '{"input_length": 8}\n' * 3})
    (tmp_path / "aiperf").chmod(0o755)
    options = "--model m --trace trace.jsonl --tokenizer . --scratch scratch -- --streaming"

    output = run_python(SCRIPTS / "replay_trace.py", "--url", server.url, *options.split())

    assert output == "profile --streaming --conversation-num 3 --tokenizer local/tokenizer\n"
    assert set(server.paths) == {"/v1/chat/completions"}


def test_dynamo_wheels(run_python, tmp_path):
    write_files(tmp_path, {"pip.py": "import sys; print(*sys.argv[1:])"})
    script = str(SCRIPTS / "dynamo_wheels.py")
    code = f"import os, runpy; os.environ['DYNAMO_VERSION'] = '1.6.1'; runpy.run_path({script!r}, run_name='__main__')"

    assert run_python("-c", code, "install").endswith("ai-dynamo-runtime==1.6.1 ai-dynamo==1.6.1\n")


def test_llm_d_dp_rank_proxy(run_python, tmp_path):
    write_files(tmp_path, {"aiohttp.py": "web = None"})
    metrics = 'running{dp_rank="0"} 3\nrunning{dp_rank="1"} 5\n'
    code = "import runpy, sys; print(runpy.run_path(sys.argv[1])['filter_metrics'](sys.argv[2], '1'), end='')"

    assert run_python("-c", code, SCRIPTS / "llm_d_dp_rank_proxy.py", metrics) == 'running{dp_rank="1"} 5\n'


def test_mooncake_egm_store(run_python, tmp_path):
    write_files(tmp_path, {"node0/cpulist": "0-2,8\n"})
    code = f"""import pathlib, sys
sys.path.append({str(SCRIPTS)!r})
import mooncake_egm_store as store
store.NODE_DIRECTORY = pathlib.Path()
print(sorted(store.read_cpus(0)))
"""

    assert run_python("-c", code) == "[0, 1, 2, 8]\n"

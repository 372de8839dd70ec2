"""Stands in for the vLLM prefill and the TileRT decode server behind TileRT's router. A file replaces the KV cache."""

import itertools
import json
import os
import sys
import uuid
from pathlib import Path

import uvicorn
from fastapi import FastAPI
from tilert.pd_vllm.wire import derive_rid
from tokenizers import Tokenizer

app = FastAPI()
tokenizer = Tokenizer.from_file(f"{os.environ['STAND_IN_TOKENIZER']}/tokenizer.json")


def get_option(name):
    return sys.argv[sys.argv.index(name) + 1]


@app.get("/health")
def get_health():
    return {}


@app.get("/capabilities")
def get_capabilities():
    return {"capabilities": {"ignore_eos": False}}


@app.post("/v1/completions")
def run_prefill(body: dict):
    words = body["prompt"].split()
    period = words[words.index(words[-1]) + 1 :] or ["a"]
    token_ids = tokenizer.encode("".join(f" {word}" for word in itertools.islice(itertools.cycle(period), 64))).ids
    request_id = f"cmpl-{uuid.uuid4().hex}"
    transfer = {"token_ids": token_ids, "port": body["kv_transfer_params"]["tilert_ctrl_port"]}
    Path(os.environ["RECORDS"], derive_rid(request_id)).write_text(json.dumps(transfer))
    return {"id": request_id, "choices": [{"logprobs": {"tokens": [f"token_id:{token_ids[0]}"]}}]}


@app.post("/pd/decode")
def run_decode(body: dict):
    transfer = json.loads(Path(os.environ["RECORDS"], body["rid"]).read_text())
    assert transfer["port"] == int(get_option("--ctrl-port"))
    return {"token_ids": transfer["token_ids"][: body["max_tokens"]], "timing_ms": {"finish_reason": "length"}}


uvicorn.run(app, host="0.0.0.0", port=int(get_option("--port" if sys.argv[1] == "serve" else "--http-port")))

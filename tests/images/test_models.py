"""`hf:` models, fetched by the hub's real client from a small hub on loopback."""

import asyncio
import hashlib
import json
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from orchestrator.host.local import LocalHost
from orchestrator.images.errors import ImageError
from orchestrator.images.models import find_recipe_hub_cache
from orchestrator.images.requirements import resolve_versions
from orchestrator.model.plan import ContainerMount, ContainerSpec, ModelSpec, Step
from orchestrator.model.records import replace
from tests.support import stand_in_engine
from tests.support.image_cache import ImageCacheHarness, build_image_plan
from tests.support.jobs import submit_recipe, write_cluster_with_programs
from tests.support.planning import parse_argv

COMMIT, TOKEN = "c0ffee" * 6 + "1234", "hf_planted_token"
OLD_COMMIT = "0123456789" * 4
FILES = {"config.json": b"{}", "tokenizer.json": b"[]", "model.safetensors": b"weights" * 1000}
MODEL = ModelSpec(source="hf:team/tiny")


class HubHandler(BaseHTTPRequestHandler):
    """Two private repositories. The revision `old` is OLD_COMMIT, and any other is COMMIT."""

    def do_GET(self):
        path, headers = self.path.partition("?")[0], {}
        self.server.requests.append(f"{self.command} {path}")
        commit = OLD_COMMIT if re.search(f"/(old|{OLD_COMMIT})(/|$)", path) else COMMIT
        if not re.search("team/(tiny|draft)", path) or self.headers.get("authorization") != f"Bearer {TOKEN}":
            return self.send_reply(401, b"{}", {"X-Error-Code": "RepoNotFound"})
        if "/resolve/" in path:
            body = FILES[path.rpartition("/")[2]]
            headers = {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha1(body).hexdigest()}"'}
        elif "/tree/" in path:
            tree = [
                {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
                for name, data in FILES.items()
            ]
            body = json.dumps(tree).encode()
        else:
            siblings = [{"rfilename": name} for name in FILES]
            body = json.dumps({"id": "team/tiny", "sha": commit, "siblings": siblings}).encode()
        return self.send_reply(200, body, headers)

    do_HEAD = do_GET

    def send_reply(self, status, body, headers):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.requests = []
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def cache(tmp_path, hub):
    cache = ImageCacheHarness(tmp_path, "none")
    cache.env |= {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_TOKEN": TOKEN, "HF_HUB_OFFLINE": ""}
    return cache


def list_downloads(hub):
    return sorted(line.rpartition("/")[2] for line in hub.requests if line.startswith("GET /team"))


def test_each_file_is_fetched_once_and_weights_only_when_required(cache, hub):
    without_weights = cache.prepare_plan(build_image_plan(model=replace(MODEL, weights=False)))
    assert without_weights.model_revision == COMMIT
    assert list_downloads(hub) == ["config.json", "tokenizer.json"]
    assert cache.find_cached(build_image_plan(model=MODEL)).model_path == ""

    async def prepare_in_thread():
        return await asyncio.to_thread(cache.prepare_plan, build_image_plan(model=MODEL))

    async def prepare_concurrently():
        return await asyncio.gather(*(prepare_in_thread() for _ in range(3)))

    assert asyncio.run(prepare_concurrently()) == [without_weights] * 3
    assert list_downloads(hub) == sorted(FILES)

    hub.requests.clear()
    assert cache.prepare_plan(build_image_plan(model=MODEL)) == without_weights
    assert hub.requests == []

    weights = Path(without_weights.model_path, "model.safetensors")
    weights.resolve().unlink()
    cache.prepare_plan(build_image_plan(model=MODEL))
    assert weights.read_bytes() == FILES["model.safetensors"]


def test_an_engine_finds_the_copy_by_its_id_in_the_submitters_cache(cache):
    cache.env["HF_HOME"] = str(cache.directory / "mine")
    prepared = cache.prepare_plan(build_image_plan(model=MODEL))
    assert prepared.model_cache == str(cache.directory / "mine/hub")

    engine = "import huggingface_hub as hub; print(hub.snapshot_download('team/tiny'))"
    env = {"HF_HUB_CACHE": prepared.model_cache, "HF_HUB_OFFLINE": "1"}
    assert subprocess.check_output([sys.executable, "-c", engine], env=env, text=True).strip() == prepared.model_path


def test_draft_models_and_pinned_revisions_are_downloaded_and_their_commits_recorded(cache, hub):
    drafts = (ModelSpec(source="hf:team/draft"), ModelSpec(source="hf:team/draft", revision="old"))
    plan = replace(build_image_plan(model=replace(MODEL, revision=OLD_COMMIT)), extra_models=drafts)

    def get_commits(prepared):
        return [prepared.model_revision, *(model.revision for model in prepared.extra_models)]

    def resolve_commits():
        return get_commits(asyncio.run(resolve_versions(plan, cache.cluster, host=LocalHost(), env=cache.env)))

    assert (resolve_commits(), hub.requests) == ([OLD_COMMIT], [])
    prepared = cache.prepare_plan(plan)

    assert get_commits(prepared) == resolve_commits() == [OLD_COMMIT, COMMIT, OLD_COMMIT]
    for model in prepared.extra_models:
        assert Path(model.path).name == model.revision and Path(model.path).is_relative_to(model.cache)
        assert Path(model.path, "model.safetensors").read_bytes() == FILES["model.safetensors"]
    hub.requests.clear()
    with_local_model = cache.prepare_plan(replace(plan, model=ModelSpec(source="/models/a")))
    assert (with_local_model.extra_models, hub.requests) == (prepared.extra_models, [])


def test_a_worker_is_given_the_downloaded_draft_model(lab, hub, tmp_path, tokenizer_dir):
    programs = stand_in_engine.install_programs(tmp_path / "programs")
    args = {"speculative-draft-model-path": "team/draft", "speculative-draft-model-revision": "old"}
    recipe = {
        "engine": {"type": "sglang", "speedup_ratio": None},
        "model": {"path": str(tokenizer_dir)},
        "roles": {"prefill": None, "decode": None, "agg": {"nodes": 1, "workers": 1, "args": args}},
        "frontend": {"type": "sglang"},
        "policy": {"waive": ["missing-package", "model-files", "attention-heads"]},
    }
    env = {"RECORDS": str(tmp_path), "PYTHONPATH": str(programs), "HF_HOME": str(tmp_path / "home")}
    env |= {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_TOKEN": TOKEN, "HF_HUB_OFFLINE": ""}

    status = submit_recipe(
        lab, tmp_path, recipe, cluster=write_cluster_with_programs(lab, tmp_path, programs), env=env
    ).wait_for_end()

    assert status["state"] == "succeeded", status["cause"]
    (start,) = stand_in_engine.read_records(tmp_path, "starts")
    (snapshot,) = map(Path, parse_argv(start["argv"])["speculative-draft-model-path"])
    assert snapshot.name == OLD_COMMIT and (snapshot / "model.safetensors").is_file()
    assert not start["env"].get("HF_HUB_OFFLINE")


def test_an_inaccessible_repository_gives_a_hint_and_does_not_leak_the_token(cache):
    with pytest.raises(ImageError, match=r"(?s)team/other: .*not accessible with your token.*HF_TOKEN") as error_info:
        cache.prepare_plan(build_image_plan(model=ModelSpec(source="hf:team/other")))
    assert not error_info.value.transient
    assert not any(TOKEN.encode() in path.read_bytes() for path in cache.directory.rglob("*") if path.is_file())
    with pytest.raises(ImageError, match="is not a valid model id"):
        cache.prepare_plan(build_image_plan(model=ModelSpec(source="hf:../../etc")))


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        ({"HF_HOME": "/hf"}, "/shared/hf/hub"),
        ({"HF_HOME": "/hf", "HF_HUB_CACHE": "/hf/deep/x"}, "/shared/deep/x"),
        ({"HF_HOME": "/inside/only"}, None),
        ({}, None),
    ],
)
def test_a_recipes_own_hub_cache_is_followed_through_its_mounts(env, expected):
    mounts = (
        ContainerMount(source="/shared/hf", target="/hf"),
        ContainerMount(source="/shared/deep", target="/hf/deep"),
    )
    container = ContainerSpec(image="main", mounts=mounts)
    worker = Step(name="w", role="agg", worker=0, nodes=(0,), argv=(), log="", env=env, container=container)
    assert find_recipe_hub_cache(build_image_plan(steps=(worker,))) == expected


def test_a_hub_cache_that_the_login_node_lacks_is_left_to_the_engines(cache, hub):
    (cache.directory / "not-a-directory").touch()
    mount = ContainerMount(source=str(cache.directory / "not-a-directory/hub"), target="/hf")
    worker = Step(
        name="w", role="agg", worker=0, nodes=(0,), argv=(), log="", container=ContainerSpec(image="a", mounts=(mount,))
    )
    cache.env["HF_HUB_CACHE"] = "/hf/"

    prepared = cache.prepare_plan(build_image_plan(model=MODEL, steps=(worker,)))

    assert (prepared.model_path, prepared.model_revision, prepared.model_cache) == ("team/tiny", None, None)
    assert "is not shared with the login node" in prepared.notes[0]
    assert list_downloads(hub) == []


def test_a_local_model_needs_no_download_and_a_setup_script_is_recorded_by_content(cache):
    script = cache.directory / "configs/patches/fix.sh"
    script.parent.mkdir(parents=True)
    script.write_text("true")
    prepared = cache.prepare_plan(
        replace(build_image_plan(model=ModelSpec(source="/models/a")), labels={"setup_script": "fix.sh"})
    )
    assert (prepared.model_path, prepared.model_cache) == ("/models/a", None)
    assert prepared.setup_digest == hashlib.sha256(b"true").hexdigest()

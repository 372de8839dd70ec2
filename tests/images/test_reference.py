import pytest

from orchestrator.images.aliases import load_shipped_aliases, resolve_alias
from orchestrator.images.errors import ImageError
from orchestrator.images.reference import normalize_reference, parse_reference

DIGEST = "sha256:" + "ab" * 32
SGLANG = "docker.io/lmsysorg/sglang:v0.5.11-cu130"
NGC = "nvcr.io/nvidia/ai-dynamo/sglang-runtime"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("lmsysorg/sglang:v0.5.11-cu130", SGLANG),
        (SGLANG, SGLANG),
        (f" docker://{SGLANG}\r", SGLANG),
        ("index.docker.io/lmsysorg/sglang:v0.5.11-cu130", SGLANG),
        ("registry-1.docker.io#lmsysorg/sglang:v0.5.11-cu130", SGLANG),
        ("nginx", "docker.io/library/nginx:latest"),
        ("nginx:1.27.4", "docker.io/library/nginx:1.27.4"),
        ("docker.io/nginx:5000", "docker.io/library/nginx:5000"),
        ("nvcr.io#nvidia/ai-dynamo/sglang-runtime:0.8.1.post1", f"{NGC}:0.8.1.post1"),
        ("docker://$oauthtoken@NVCR.io#nvidia/ai-dynamo/sglang-runtime:RC_1", f"{NGC}:RC_1"),
        (f"{NGC}:1.0@{DIGEST}", f"{NGC}@{DIGEST}"),
        (f"{NGC}@{DIGEST}", f"{NGC}@{DIGEST}"),
        (f"nvcr.io#nvidia/ai-dynamo/sglang-runtime:{DIGEST}", f"{NGC}@{DIGEST}"),
        (f"nginx@{DIGEST}", f"docker.io/library/nginx@{DIGEST}"),
        ("localhost/a", "localhost/a:latest"),
        ("hub:5000/a/b:c", "hub:5000/a/b:c"),
        ("hub#a", "hub#a:latest"),
        ("/images/Sglang+v1.sqsh", "/images/Sglang+v1.sqsh"),
        ("lmsysorg+sglang+v0.5.sqsh", "lmsysorg+sglang+v0.5.sqsh"),
    ],
)
def test_every_syntax_is_normalized(text, expected):
    assert normalize_reference(text) == expected


@pytest.mark.parametrize(
    "text", ["", "a b", "a:", "a@sha256:abc", "a/../b", "https://a.io/b", "-rf", "a:b;c", "a" * 100_000]
)
def test_an_invalid_reference_is_rejected(text):
    with pytest.raises(ImageError, match="not an image reference"):
        parse_reference(text)


def test_names_the_cause_of_two_common_mistakes_and_shows_no_password():
    with pytest.raises(ImageError, match="lower case"):
        parse_reference("LMSysOrg/sglang:v1")
    with pytest.raises(ImageError, match="cannot hold a password") as error_info:
        parse_reference("me:hunter22@nvcr.io/a/b:1")
    assert "hunter22" not in str(error_info.value)


def test_the_clusters_aliases_override_the_shipped_ones_and_may_name_them():
    assert resolve_alias("vllm-0.21.0", {}) == "vllm/vllm-openai:v0.21.0"
    assert resolve_alias("vllm-0.21.0", {"vllm-0.21.0": "/own.sqsh"}) == "/own.sqsh"
    assert resolve_alias("engine", {"engine": "vllm-0.21.0"}) == "vllm/vllm-openai:v0.21.0"
    assert resolve_alias("other:1", {}) == "other:1"


def test_every_shipped_alias_names_a_fixed_release():
    assert all(parse_reference(reference).version != "latest" for reference in load_shipped_aliases().values())

"""Secret detection in environments, recipes and commands."""

import pytest

from orchestrator.model.secret_names import is_secret_name
from orchestrator.model.secrets import SecretRedactor

SECRET = "planted-0123456789-abcdef"


@pytest.mark.parametrize(
    "source",
    [
        *({name: SECRET} for name in ("HF_TOKEN", "PGPASSWORD", "REGISTRY_PASS", "SLURM_JWT", "SLURMSERVE_WEBHOOK")),
        {"roles": {"agg": {"args": {"api-key": SECRET}}}},
        {"https_proxy": f"http://me:{SECRET}@proxy:3128"},
        {"REPOSITORY": f"https://{SECRET}@git.example/engine"},
        ("serve", "--api-key", SECRET),
        ["serve", f"--admin-api-key={SECRET}"],
        ["--loader-config", f'{{"threads": 4, "secret_key": "{SECRET}"}}'],
        f"HF_TOKEN={SECRET} client",
        f"client --fast --api-key '{SECRET}'; echo done",
        f"curl -H 'Authorization: Bearer {SECRET}' 'http://host/?a=1&token={SECRET}&b=2'",
        f"curl -H 'Authorization: Token {SECRET}' -H 'Cookie: session={SECRET}' 'http://host/?key={SECRET}'",
        f"curl -s -u me:{SECRET} http://host",
        f"docker login -u me -p {SECRET} registry",
        f"sshpass -p '{SECRET}' ssh host",
        *(f"client {flag} {SECRET}" for flag in ("--key", "--pass", "--pwd")),
    ],
    ids=str,
)
def test_a_secret_is_found(source):
    assert SecretRedactor(source).values == [SECRET]


@pytest.mark.parametrize(
    "key", ["hf_Planted0123456789abcdef", "sk-proj-Planted0123456789_abc", "eyJPlanted012345.abc.def"]
)
@pytest.mark.parametrize("text", ["login {} failed", "login ${{KEY:-{}}}"])
def test_a_key_is_recognised_by_its_prefix(key, text):
    assert SecretRedactor(text.format(key)).values == [key]


@pytest.mark.parametrize(("piece", "count"), [("eyJ-", 50_000), ("://a:", 300_000)])
def test_a_long_line_of_partial_matches_contains_no_secret(piece, count):
    assert SecretRedactor(piece * count).values == []


@pytest.mark.parametrize(
    "source",
    [
        {"MAX_NUM_TOKENS": "1048576", "SORT_KEY": "timestamp", "fusion_pass": "allreduce", "HF_TOKEN": "short"},
        {"container": "docker://ubuntu:24.04.1@sha256:abcdef", "ssh": "ssh://builder@login"},
        ("--require-token", "--tokenizer", "/models/llama"),
        {"extra_mount": ["/etc/passwd:/etc/passwd", "/home/me/.hf/token:/root/.cache/huggingface/token"]},
        {"url": "http://webhook:8080/hook", "container": "registry/no-secret:v1.2.3-cuda"},
        {"path": "hf:org/sk-llama-3-70b-instruct", "name": "sk-prefill-8-decode-16-mtp"},
        {"path": "/lustre/hf_DeepSeekV3Instruct0324"},
        ("--eos-token", "<|im_end|>", '{"pad_token": "<|endoftext|>"}', "time_to_first_token: 0.012345"),
        'client --api-key "$MY_API_KEY" --require-token --verbose',
        'curl -u "$USER:$PASSWORD" -H "Authorization: Bearer $KEY" host; docker run -u 1000:100000 -p 8000:8000',
        "sort --key timestamp",
    ],
    ids=str,
)
def test_a_setting_is_not_masked(source):
    assert SecretRedactor(source).values == []


@pytest.mark.parametrize("password", ["", "x-oauth-basic"])
def test_a_token_in_place_of_a_urls_user_is_a_secret(password):
    token = "Planted0123456789abcdefgh"
    assert token in SecretRedactor(f"git clone https://{token}:{password}@example.com/x").values


SECRET_NAMES = """
    WANDB_KEY OPENAI_KEY HF_TOKEN_READ AZURE_STORAGE_KEY DB_PWD OTEL_EXPORTER_OTLP_HEADERS MYSQL_PWD GROQ_KEY
    OTEL_EXPORTER_OTLP_TRACES_HEADERS GITHUB_TOKEN_2 TOKEN_PROD HF_WRITE_TOKEN OPENAI_API_KEY_BACKUP SENTRY_DSN
    AWS_SECRET_ACCESS_KEY AWS_SESSION_TOKEN SECRET_KEY_BASE AZURE_STORAGE_CONNECTION_STRING GH_PAT_CI DB_PASS
    DOCKER_AUTH_CONFIG REDISCLI_AUTH SLACK_WEBHOOK_URL NGC_CLI_API_KEY KV_CACHE_AUTH_TOKEN OPENAI_APIKEY DB_PW
    apiKey accessToken client_secret wandb-key hf_token db-pwd LITELLM_MASTER_KEY ADMIN_PASSWORD_OLD VLLM_API_KEYS
    IMAGE_PULL_TOKEN INPUT_TOKEN NEW_RELIC_KEY SECRET_VALUE SSHPASS DBPASS WANDBKEY GITHUBTOKEN SMTP_PASS_PROD
    AUTHORIZATION AUTH_HEADER BEARER
"""
SETTING_NAMES = """
    MAX_TOKEN PWD OLDPWD TOKENIZERS_PARALLELISM max-total-tokens SGLANG_SIMULATE_ACC_TOKEN_MODE DYN_TOKENIZER
    VLLM_SHARED_EXPERTS_STREAM_TOKEN_THRESHOLD long-prefill-token-threshold tokens_per_block HF_TOKEN_PATH
    SSH_AUTH_SOCK PASSWORD_FILE CACHE_KEY PUBLIC_KEY key joules_per_token output_token_throughput eos_token_id
    HF_HUB_DISABLE_IMPLICIT_TOKEN idempotency_key KEYBOARD MONKEY PATH BYPASS num_key_value_heads NUM_TOKEN
"""


@pytest.mark.parametrize("name", SECRET_NAMES.split())
def test_a_secret_name_is_masked_as_a_variable_and_in_a_command(name):
    assert SecretRedactor({name: SECRET}).values == [SECRET]
    assert SecretRedactor(f"{name}={SECRET} client").values == [SECRET]


@pytest.mark.parametrize("name", SETTING_NAMES.split())
def test_a_setting_name_is_readable(name):
    assert not is_secret_name(name)
    assert not SecretRedactor({name: "ordinary"}, f"{name}=131072 client").secrets


@pytest.mark.parametrize(
    "env",
    [
        {"HF_TOKEN": f"{SECRET}\n"},
        {"OPENAI_API_KEYS": f"another-key-0123, {SECRET}"},
        {"PRIVATE_KEY": f"-----BEGIN PRIVATE KEY-----\n{SECRET}\n-----END PRIVATE KEY-----"},
        {"DOCKER_AUTH_CONFIG": f'{{"auths": {{"nvcr.io": {{"auth": "{SECRET}"}}}}}}'},
    ],
    ids=str,
)
def test_a_part_of_a_secret_is_masked_alone(env):
    assert SecretRedactor(env)(f"nvcr.io rejected {SECRET}.") == "nvcr.io rejected <redacted>."


def test_a_count_under_an_ambiguous_name_is_readable():
    assert not SecretRedactor({"CONTEXT_TOKEN": "131072", "session_key": "session_id"}).secrets


@pytest.mark.parametrize(
    "argument", ["'first second'", '"first second"', r"first\ second", "first,second", "'first;second)'"]
)
@pytest.mark.parametrize("separator", [" ", "="])
def test_a_whole_argument_is_masked(argument, separator):
    command = f"login --password{separator}{argument} --user me"
    text = SecretRedactor(command)(command)
    assert "first" not in text and "second" not in text and text.endswith(" --user me")


def test_each_exported_header_is_masked():
    redactor = SecretRedactor({"OTEL_EXPORTER_OTLP_HEADERS": f"Authorization=Bearer%20{SECRET},api-key=abc12345"})
    assert redactor(f"sent {SECRET} and abc12345") == "sent <redacted> and <redacted>"

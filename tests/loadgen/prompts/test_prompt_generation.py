import hashlib
import inspect
import json
import os
import shutil
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.in_image import engine_encoding
from orchestrator.loadgen.prompt_cache import PromptCache, build_pass_spec
from orchestrator.loadgen.prompts.chat_template import load_template
from orchestrator.loadgen.prompts.errors import WorkloadError
from orchestrator.loadgen.prompts.prompt_salt import PromptSalt
from orchestrator.loadgen.prompts.random_prompt_builder import RandomPromptBuilder, TokenRange, build_texts_directly
from orchestrator.loadgen.prompts.request_file import RequestFile
from orchestrator.loadgen.prompts.token_vocabulary import TokenVocabulary
from orchestrator.model.load import AgenticSpec, ChatFrame, LoadSpec
from orchestrator.model.records import replace


@pytest.fixture(scope="module")
def load(tokenizer_dir):
    return LoadSpec(concurrency=1, requests=5, isl=256, osl=100, tokenizer=str(tokenizer_dir))


@pytest.fixture(scope="module")
def vocabulary(load):
    return TokenVocabulary(load)


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    directory = tmp_path_factory.mktemp("prompts")
    prompt_cache = PromptCache(directory, directory)

    def generate_rows(load):
        with RequestFile(prompt_cache.get_request_file(load)) as request_file:
            return [
                [json.loads(request_file.read_prompt(index)), request.prompt_len, request.output_len]
                for index, request in enumerate(request_file.read_all_requests())
            ]

    return generate_rows


# The digests are of what srt-slurm 1.0.68's sample_random_requests returns for SmolLM2's tokenizer.
@pytest.mark.parametrize(
    ("shape", "digest"),
    [
        ({"isl": 1024, "requests": 1000, "range_ratio": 0.8, "chat_template": True}, "d10f2d2157b11ece"),
        ({"isl": 1024, "requests": 600, "range_ratio": 0.8, "chat_template": False}, "3921b74a0e2a3b5b"),
        ({"isl": 8192, "requests": 60, "range_ratio": 1.0, "chat_template": True}, "39678d9f82d3cd95"),
        ({"isl": 60000, "requests": 5, "range_ratio": 0.8, "chat_template": True}, "e0cd78030b30f0f7"),
        ({"isl": 40, "requests": 6000, "range_ratio": 0.5, "chat_template": True}, "298dd6726b632c02"),
        ({"isl": 7, "requests": 20, "range_ratio": 0.5, "chat_template": False}, "662e72032b9cc781"),
    ],
)
def test_prompts_are_sa_benchs(load, rows, shape, digest):
    assert hashlib.sha256(json.dumps(rows(replace(load, **shape))).encode()).hexdigest()[:16] == digest


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.integers(0, 49151) | st.integers(49000, 49151), st.integers(0, 600), st.integers(0, 600))
def test_spliced_text_equals_the_reference_implementation(vocabulary, start, span, length):
    ranges = [TokenRange(start, span, length)]
    assert vocabulary.prompt_builder.is_spliceable
    assert vocabulary.prompt_builder.build_texts(ranges) == build_texts_directly(vocabulary.tokenizer, ranges)


def test_a_context_sensitive_tokenizer_is_not_spliced(vocabulary):
    real = vocabulary.tokenizer
    context_sensitive = replace(real, vocab_size=2000, encode=lambda texts: real.encode([f"x{text}" for text in texts]))
    ranges = [TokenRange(900, 500, 400)]
    assert not RandomPromptBuilder(context_sensitive).is_spliceable
    assert RandomPromptBuilder(context_sensitive).build_texts(ranges) == build_texts_directly(context_sensitive, ranges)


def test_a_tokenizer_that_transformers_must_load_gives_the_same_prompts(load, rows, tmp_path):
    directory = shutil.copytree(load.tokenizer, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    config = json.loads((directory / "tokenizer_config.json").read_text())
    (directory / "tokenizer_config.json").write_text(json.dumps(config | {"auto_map": {}}))
    assert rows(replace(load, tokenizer=str(directory))) == rows(load)


def test_the_cache_is_keyed_by_tokenizer_and_workload(load, tmp_path):
    def get_request_file(load):
        return PromptCache(tmp_path / "cache", tmp_path).get_request_file(build_pass_spec(load, warm_up=False))

    first = get_request_file(load)
    inode = first.stat().st_ino
    directory = shutil.copytree(load.tokenizer, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    assert get_request_file(replace(load, concurrency=9, rate=2.0, tokenizer=str(directory))).stat().st_ino == inode
    assert get_request_file(replace(load, tokenizer=str(directory / "tokenizer.json"))) == first
    assert get_request_file(replace(load, seed=1)) != first
    (directory / "chat_template.jinja").write_text("Q: {{ messages[0].content }}")
    assert get_request_file(replace(load, tokenizer=str(directory))).read_bytes().startswith(b'"Q: ')


def test_an_unusable_cache_falls_back_to_the_scratch_directory(load, tmp_path):
    (tmp_path / "file").touch()
    assert PromptCache(tmp_path / "file" / "cache", tmp_path).get_request_file(load).parent == tmp_path


def test_pruning_keeps_recently_used_files(load, tmp_path):
    for name in ("old.script", "recent.script"):
        (tmp_path / name).write_text("content")
    os.utime(tmp_path / "old.script", (0, 0))
    created = PromptCache(tmp_path, tmp_path, max_bytes=1).get_request_file(load)
    assert set(tmp_path.iterdir()) == {created, tmp_path / "recent.script"}


def test_a_template_has_what_transformers_gives_it(tmp_path):
    source = (
        "{{ bos_token }}\n{% for m in messages %}\n  {%- generation %}{{ m | tojson }}{% endgeneration -%}\n"
        "{% break %}{% endfor %}{% if add_generation_prompt %}>{% endif %}"
    )
    config = {"bos_token": {"content": "<s>"}, "chat_template": [{"name": "default", "template": source}]}
    assert load_template(tmp_path, config)("é<") == '<s>\n{"role": "user", "content": "é<"}>'
    with pytest.raises(WorkloadError, match="needs a system"):
        load_template(tmp_path, {"chat_template": "{{ raise_exception('needs a system message') }}"})


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ({"isl": 16}, "no room beside the chat template's 30 tokens"),
        ({"tokenizer": "/no/such/directory"}, "neither a directory nor a model"),
        ({"tokenizer": os.path.dirname(__file__)}, "no loadable tokenizer"),
        ({"chat_frame": ChatFrame(before="a", after="b", sample_ids=(1,))}, "different tokens"),
    ],
)
def test_prompt_generation_errors_give_the_reason(load, rows, shape, message):
    with pytest.raises(WorkloadError, match=message):
        rows(replace(load, **shape))


def test_a_data_set_may_have_a_bom_crlf_and_blank_lines(load, rows, tmp_path):
    path = tmp_path / "rows.jsonl"
    lines = [
        {"prompt": "twelve chars", "expected_output_len": 5},
        {
            "input": {
                "messages": [{"role": "user", "content": "é"}, {"role": "assistant", "content": "x"}],
                "num_tokens": 9,
            }
        },
    ]
    path.write_bytes(b"\xef\xbb\xbf" + "\r\n\r\n".join(map(json.dumps, lines)).encode())
    dataset = replace(load, workload="dataset", dataset_path=str(path))
    assert sorted(rows(dataset)) == [["twelve chars", 3, 5], ["é", 1, 128]]
    for content, message in [
        (b'{"prompt": "a"}\n{"text": "b"}', "rows.jsonl:2: has no prompt"),
        (b'{"prompt": "a", "max_tokens": "many"}', "rows.jsonl:1: Expected `int"),
        ('{"prompt": "a"}'.encode("utf-16"), "not UTF-8"),
        (b"", "has no rows"),
    ]:
        path.write_bytes(content)
        with pytest.raises(WorkloadError, match=message):
            rows(dataset)


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        *(({"prompt": "four", name: 7}, 7) for name in ("output_tokens", "output_len", "max_completion_tokens")),
        *(({"Prompt": "four", name: 7}, 7) for name in ("Max Tokens", "maxNewTokens", "OSL", "num_output_tokens")),
        ({"prompt": "four", "max_tokens": 12.0, "prompt_len": None}, 12),
        ({"prompt": "four", "max_tokens": "12", "output_tokens": 7}, 12),
        ({"prompt": "four", "max_input_tokens": 7, "output_tokens": [1, 2]}, 128),
        ({"input": {"messages": [{"role": "user", "content": "four"}]}, "max_tokens": 7}, 7),
        ({"messages": [{"role": "user", "content": "four"}], "max_tokens": 7}, 7),
        ({"input": "four", "output_length": 7}, 7),
        ({"prompt": "four", "sampling_params": {"temperature": 0, "max_new_tokens": 7}}, 7),
        ({"prompt": "four", "options": {"num_predict": 7}}, 7),
        ({"prompt": "four", "requested_output_tokens": 7}, 7),
        ({"prompt": "four", "output_len": 7, "osl": 8}, "several output lengths: outputlen=7, osl=8"),
        ({"prompt": "four", "max_tokens": 12.5}, "rows.jsonl:1: Expected `int`"),
    ],
)
def test_a_data_sets_output_length_is_found_under_any_spelling(load, rows, tmp_path, row, expected):
    (tmp_path / "rows.jsonl").write_text(json.dumps(row))
    dataset = replace(load, workload="dataset", dataset_path=str(tmp_path / "rows.jsonl"))
    if isinstance(expected, str):
        with pytest.raises(WorkloadError, match=expected):
            rows(dataset)
    else:
        assert rows(dataset) == [["four", 1, expected]]


def test_messages_that_the_completions_endpoint_does_not_get_are_not_counted(load, rows, tmp_path):
    messages = [{"role": "system", "content": "rule " * 500}, {"role": "user", "content": "one two three"}]
    (tmp_path / "rows.jsonl").write_text(json.dumps({"input": {"messages": messages, "num_tokens": 503}}))
    dataset = replace(load, workload="dataset", dataset_path=str(tmp_path / "rows.jsonl"))
    assert rows(dataset) == [["one two three", 3, 128]]


@pytest.mark.parametrize(
    "shape",
    [
        {},
        {"chat_template": False},
        {"chat_template": False, "isl": 3},
        {"endpoint": "chat"},
        {"workload": "agentic", "agentic": AgenticSpec(turns=1, prefix_tokens=32)},
    ],
)
def test_a_salt_changes_a_prompts_start_and_keeps_its_length(load, vocabulary, tmp_path, shape):
    load = replace(load, requests=300, **shape)
    with RequestFile(PromptCache(tmp_path, tmp_path).get_request_file(load)) as request_file:
        salt, length_changes = PromptSalt(b"\1" * request_file.request_count, per_key=True, nonce=1), []
        for index, request in enumerate(request_file.read_all_requests()):
            prompts = (
                request_file.read_prompt(index),
                salt.apply_to_prompt(index, request, request_file.read_prompt(index)),
            )
            parts = [json.loads(b"[%b]" % prompt)[0] for prompt in prompts]
            original, salted = (part if isinstance(part, str) else part["content"] for part in parts)
            assert original != salted
            assert prompts[0][request.salt_start :][:40] != prompts[1][request.salt_start :][:40]
            length_changes.append(vocabulary.count_tokens(salted) - vocabulary.count_tokens(original))
    assert abs(sum(length_changes)) < 0.5 * len(length_changes)


def test_agentic_text_has_the_tokens_that_were_asked_for(vocabulary):
    assert len(vocabulary.tokenizer.encode([vocabulary.generate_words(700, 1, 2)])[0]) == 700
    assert vocabulary.generate_words(700, 1, 2).startswith(vocabulary.generate_words(33, 1, 2))


def test_an_encoding_that_rewrites_the_message_is_refused(tmp_path):
    (tmp_path / "theirs.py").write_text(
        "class Trimming:\n"
        "    from_pretrained = classmethod(lambda kind, *_, **__: kind())\n"
        "    apply_chat_template = lambda self, messages, **_: messages[0]['content'].strip()\n"
    )
    argv = [sys.executable, "-c", inspect.getsource(engine_encoding), "theirs.Trimming", "model"]
    process = subprocess.run(argv, cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 1
    assert "rewrites the text" in process.stderr

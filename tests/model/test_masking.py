"""Masking keeps the structure and the numbers of records and of JSON."""

import json

from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.model.masking import mask_json_bytes, mask_record, mask_to_builtins
from orchestrator.model.plan import Step
from orchestrator.model.results import PointResult
from orchestrator.model.secrets import MASK, SecretRedactor


def test_a_numeric_secret_leaves_numbers_intact():
    result = {"tokens": 131072, "rate": float("inf"), "gaps": [0.131072], "error": "bad 131072"}
    data = json.dumps(result | {"db_password": 131072}).encode()

    masked_data = mask_json_bytes(data, SecretRedactor({"DB_PASSWORD": "131072"}))

    assert json.loads(masked_data) == result | {"error": "bad ******", "db_password": "****"}


def test_a_secret_that_equals_a_field_name_leaves_the_field():
    data = b'{"completed": 4, "note": "completed"}'
    assert json.loads(mask_json_bytes(data, SecretRedactor({"DB_PWD": "completed"}))) == {
        "completed": 4,
        "note": "*" * 9,
    }


def test_a_match_across_an_escape_is_no_secret():
    data = json.dumps({"text": "a\nabcdef"}).encode()
    assert mask_json_bytes(data, SecretRedactor({"DB_PWD": "nabcdef"})) == data


def test_text_in_a_json_file_is_masked():
    redactor = SecretRedactor({"DB_PWD": "hunter-22"})
    for data in (b"login hunter-22", b"[info] hunter-22", b'{"truncated": "hunter-22 and'):
        assert mask_json_bytes(data, redactor) == data.replace(b"hunter-22", b"*" * 9)


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.text('019.eZé😀"\\\n, ', min_size=6, max_size=12), st.booleans(), st.sampled_from([None, 2]))
def test_any_secret_is_masked_in_valid_json_of_the_same_length(secret, ensure_ascii, indent):
    numbers = [101010, 999999.0, 1e-19, 0.000000019, 111111111111]
    document = {"numbers": numbers, "errors": [f"<{secret}>"]}
    data = json.dumps(document, ensure_ascii=ensure_ascii, indent=indent).encode()

    masked_data = mask_json_bytes(data, SecretRedactor({"DB_PASSWORD": secret}))

    assert len(masked_data) == len(data)
    assert json.loads(masked_data) == {"numbers": numbers, "errors": [f"<{'*' * len(secret.encode())}>"]}


def test_a_short_secret_is_masked_after_its_name_only():
    recipe = {"env": {"DB_PWD": "a b"}, "args": ["--password", "a b"], "run": "x --password 'a b'", "n": "a b"}
    redactor = SecretRedactor(recipe)

    expected = {"env": {"DB_PWD": MASK}, "args": ["--password", MASK], "run": f"x --password '{MASK}'"}
    assert mask_to_builtins(recipe, redactor) == expected | {"n": "a b"}
    assert mask_json_bytes(json.dumps(recipe).encode(), redactor).count(b"a b") == 1
    assert redactor.mask_bytes(b"+ x --password 'a b' a b") == b"+ x --password '***' a b"


def test_a_record_keeps_its_enumerations_and_its_point_name():
    redactor = SecretRedactor({"DB_PASSWORD": "service", "REDIS_PASSWORD": "131072"})
    step = Step(name="a", role="client", nodes=(0,), argv=("login", "service"), log="a.out")
    result = PointResult(point="isl131072", verdict="valid", isl=131072)

    assert mask_record(step, redactor).argv == ("login", MASK)
    assert mask_record(result, redactor) == result

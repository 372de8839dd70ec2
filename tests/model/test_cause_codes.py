import json

import pytest

from orchestrator.model.cause import Cause
from orchestrator.model.cause_codes import CauseCode, CauseProperties, get_cause_properties
from orchestrator.model.codec import decode_json, encode_json


@pytest.mark.parametrize(
    ("code", "expected_text", "is_external"),
    [(CauseCode.TIME_LIMIT, "time_limit", True), ("from_a_later_release", "from_a_later_release", False)],
)
def test_a_stored_code_is_a_string_and_keeps_its_properties(code, expected_text, is_external):
    data = encode_json(Cause(code=code, cause="text"))
    stored_code = decode_json(data, Cause).code

    assert json.loads(data)["code"] == stored_code == code == expected_text
    assert get_cause_properties(stored_code).is_external == is_external


def test_an_unknown_code_has_the_default_properties():
    assert get_cause_properties("image") == CauseProperties()

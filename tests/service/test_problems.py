"""A problem's `field` comes from the attributes of the exception, so rewording a message cannot change it."""

import json

import pytest

from tickwheel._errors import ArgumentTypeError, ArgumentValueError
from tickwheel.service._problems import build_problem_response

MESSAGES = [
    "delay must be a duration",
    "topic is the first word of this message",
    "item 7: key is invalid",
    "Object contains unknown field `cron` - at `$.retry`",  # the format of msgspec's messages
    "",
]


@pytest.mark.parametrize("message", MESSAGES)
@pytest.mark.parametrize(
    ("create_error", "expected_field"),
    [
        pytest.param(lambda message: ArgumentValueError("delay", message), "delay", id="invalid value"),
        pytest.param(lambda message: ArgumentTypeError("payload", message), "payload", id="invalid type"),
        pytest.param(lambda message: ArgumentValueError("at", message, item_index=0), "[0].at", id="batch item"),
        pytest.param(ValueError, "body", id="error without a field"),
    ],
)
def test_problem_field_does_not_depend_on_message(create_error, expected_field, message):
    problem = json.loads(build_problem_response(create_error(message)).body)
    assert problem["status"] == 400
    assert problem["field"] == expected_field
    assert problem["detail"] == message

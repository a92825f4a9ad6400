"""Validation refuses an oversized payload without the cost of encoding it."""

import pytest

from tickwheel.durable._validation import MAX_PAYLOAD_BYTES, check_payload


class IntSubclass(int):
    pass


@pytest.mark.parametrize(
    "integer", [10**4000, -(10**4000), IntSubclass(10**4000)], ids=["positive", "negative", "subclass"]
)
def test_digits_of_an_integer_count_toward_the_payload_limit(integer):
    assert check_payload([integer] * 65, 0, MAX_PAYLOAD_BYTES) >= 0
    with pytest.raises(ValueError, match="payload exceeds 256 KiB"):
        check_payload([integer] * 66, 0, MAX_PAYLOAD_BYTES)

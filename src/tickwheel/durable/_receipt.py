"""Receipts: the string that identifies one lease to the client that holds it.

A receipt is the lease token in 12 hexadecimal digits, then ONE_SHOT_FLAG or REPEAT_FLAG, then the timer's key.
"""

import re
import reprlib
from collections.abc import Iterable, Sequence
from typing import TypeAlias

from tickwheel._errors import ArgumentTypeError, ArgumentValueError
from tickwheel.durable._models import Delivery
from tickwheel.durable._validation import check_key

ONE_SHOT_FLAG = "o"
REPEAT_FLAG = "r"

# (key, lease_token, is_repeat). A plain tuple, because one is created for each acknowledged delivery.
Lease: TypeAlias = tuple[str, int, bool]

_HEADER_LENGTH = 13
_match_header = re.compile(f"[4-7][0-9a-f]{{11}}[{ONE_SHOT_FLAG}{REPEAT_FLAG}]").fullmatch  # a token has 47 bits


def format_receipt_prefix(lease_token: int) -> str:
    return f"{lease_token:012x}"


def group_receipts(deliveries: Iterable[Delivery]) -> dict[str, list[str]]:
    """Return the receipts by topic."""
    receipts_by_topic: dict[str, list[str]] = {}
    for delivery in deliveries:
        if not isinstance(delivery, Delivery):
            raise ArgumentTypeError(
                "deliveries", f"deliveries must be Delivery objects from claim(), not {type(delivery).__name__}"
            )
        receipts_by_topic.setdefault(delivery.topic, []).append(delivery.receipt)
    return receipts_by_topic


def parse_receipts(receipts: Sequence[str]) -> list[Lease]:
    leases = []
    header = None
    lease_token = 0
    is_repeat = False
    for receipt in receipts:
        if receipt[:_HEADER_LENGTH] != header:  # the receipts of one claim usually share a header
            header = receipt[:_HEADER_LENGTH]
            if not _match_header(header):
                raise ArgumentValueError(
                    "receipts",
                    f"receipts must be those of claimed deliveries, unchanged; {reprlib.repr(receipt)} is malformed",
                )
            lease_token = int(header[:-1], 16)
            is_repeat = header[-1] == REPEAT_FLAG
        leases.append((check_key(receipt[_HEADER_LENGTH:]), lease_token, is_repeat))
    return leases

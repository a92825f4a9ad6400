"""Converts the `tick` and `slots` options to the bit widths that the timing wheel uses."""

import math
import reprlib
from collections.abc import Sequence
from typing import NamedTuple

from tickwheel._errors import ArgumentValueError
from tickwheel._time.durations import Duration, parse_positive_ns

DEFAULT_TICK_SECONDS = 0.001
DEFAULT_SLOTS = (256, 64, 64, 64, 64, 64, 64)  # one rotation of the top level covers every 64-bit deadline
MAX_SLOTS_PER_LEVEL = 2**20
_MAX_SLOT_WIDTH_BITS = 62


class Geometry(NamedTuple):
    tick_bits: int  # log2 of the tick in nanoseconds
    level_bits: tuple[int, ...]  # log2 of each level's slots per rotation, from the lowest level up


def parse_geometry(tick: Duration, slots: Sequence[int]) -> Geometry:
    """Round `tick` to the nearest power of two nanoseconds, and each entry of `slots` up to a power of two."""
    tick_bits = min(round(math.log2(parse_positive_ns(tick, "tick"))), _MAX_SLOT_WIDTH_BITS)
    if not isinstance(slots, Sequence) or not slots or not all(map(_is_valid_slot_count, slots)):
        raise ArgumentValueError(
            "slots",
            f"slots must be a sequence with one integer from 1 to {MAX_SLOTS_PER_LEVEL} for each level, "
            f"such as (512, 64), not {reprlib.repr(slots)}",
        )
    level_bits: list[int] = []
    for slot_count in slots:
        if tick_bits + sum(level_bits) <= _MAX_SLOT_WIDTH_BITS:  # no 64-bit deadline could reach a higher level
            level_bits.append(max((slot_count - 1).bit_length(), 1))
    return Geometry(tick_bits, tuple(level_bits))


def _is_valid_slot_count(slot_count: object) -> bool:
    return type(slot_count) is int and 1 <= slot_count <= MAX_SLOTS_PER_LEVEL

"""Validation of the arguments that name several topics."""

import reprlib
from collections.abc import Iterable, Mapping
from functools import lru_cache

from tickwheel._errors import ArgumentTypeError, ArgumentValueError
from tickwheel.durable._validation import check_count, check_topic


def check_topics(topics: Iterable[str], field: str = "topics") -> list[str]:
    """Return the distinct topics, of which there must be at least one."""
    if isinstance(topics, str | bytes) or not isinstance(topics, Iterable):
        raise ArgumentTypeError(field, f"{field} must be a list of strings, not {reprlib.repr(topics)}")
    distinct_topics = list({check_topic(topic): None for topic in topics})
    if not distinct_topics:
        raise ArgumentValueError(field, f"{field} must not be an empty list")
    return distinct_topics


@lru_cache(maxsize=8)
def check_topic_set(topics: frozenset[str]) -> frozenset[str]:
    """Cached, because a worker waits for the same topics after each delivery."""
    return frozenset(check_topics(topics))


def check_topic_limits(limits_by_topic: Mapping[str, int]) -> dict[str, int]:
    return {topic: check_count(limits_by_topic[topic], "limit") for topic in check_topics(limits_by_topic)}

"""Encodes script calls as commands."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from msgspec import Struct

from tickwheel.durable._stores.redis.replication import ReplicaWait

_CACHED_LENGTH_COUNT = 1024
_LENGTH_PREFIXES = [b"\r\n$%d\r\n" % length for length in range(_CACHED_LENGTH_COUNT)]

SKIPPED = object()  # the reply to a skippable command whose shard is unavailable, while others are not


class Command(Struct, gc=False):
    slot: int
    payload: bytes
    replica_wait: ReplicaWait = ReplicaWait.NONE
    is_skippable: bool = False


class Template(NamedTuple):
    """The encoded part of a script call that is the same for all topics of one length. A topic is ASCII."""

    element_count: int  # including the extra keys
    placeholder: bytes  # stands for the topic
    head: bytes  # the command, the digest, the key count and the common keys
    common_args: bytes


def append_elements(parts: list[bytes], elements: Sequence[Any]) -> None:
    """Append the RESP encoding of bytes, strings and integers. Each one starts by ending the previous line.

    `hiredis.pack_command` cannot extend a cached prefix, and takes three times as long for each element.
    """
    for element in elements:
        encoded: bytes = element if type(element) is bytes else str(element).encode()
        length = len(encoded)
        parts.append(_LENGTH_PREFIXES[length] if length < _CACHED_LENGTH_COUNT else b"\r\n$%d\r\n" % length)
        parts.append(encoded)


def pack_elements(elements: Sequence[Any]) -> bytes:
    parts: list[bytes] = []
    append_elements(parts, elements)
    return b"".join(parts)


def pack_script_call(
    template: Template, topic: str, extra_keys: Sequence[str], call_id: int, memo_field: bytes, args: Sequence[Any]
) -> bytes:
    element_count, placeholder, head, common_args = template
    encoded_topic = topic.encode()
    parts = [b"*", str(element_count + 2 + len(args)).encode(), head.replace(placeholder, encoded_topic)]
    append_elements(parts, extra_keys)
    parts.append(common_args.replace(placeholder, encoded_topic))
    append_elements(parts, (call_id, memo_field))
    append_elements(parts, args)
    parts.append(b"\r\n")
    return b"".join(parts)

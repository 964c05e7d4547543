"""Reads ShareFetch and ShareAcknowledge, versions 1 and 2, without any of the broker's code.

Topic ids are passed over, because the workers read one topic.
"""

from collections.abc import Iterator
from typing import NamedTuple

from .wire import Reader

SHARE_FETCH, SHARE_ACKNOWLEDGE = 78, 79
GAP, ACCEPT, RELEASE, REJECT = range(4)
INVALID_RECORD_STATE = 121
Position = tuple[int, int]
"""A partition and an offset."""


class Request(NamedTuple):
    api: int
    version: int
    correlation_id: int
    client_id: str
    member_id: str
    session_epoch: int
    acknowledgements: dict[Position, int]
    """Their types."""


class Response(NamedTuple):
    error: int
    acknowledge_errors: dict[int, int]
    """By partition."""
    acquired: dict[Position, int]
    """Their delivery counts."""


def skip_tags(reader: Reader) -> None:
    for _ in range(reader.unsigned_varint()):
        _tag = reader.unsigned_varint()
        reader.take(reader.unsigned_varint())


def compact_bytes(reader: Reader) -> bytes:
    return reader.take(max(0, reader.unsigned_varint() - 1))


def structs(reader: Reader) -> Iterator[None]:
    """Yields where each element of an array begins."""
    for _ in range(reader.unsigned_varint() - 1):
        yield
        skip_tags(reader)


def partitions(reader: Reader) -> Iterator[int]:
    for _ in structs(reader):
        _topic_id = reader.take(16)
        for _ in structs(reader):
            yield reader.number(4)


def offsets(reader: Reader) -> range:
    return range(reader.number(8), reader.number(8) + 1)


def error_code(reader: Reader) -> int:
    code, _message = reader.number(2), reader.compact_string()
    return code


def parse_request(frame: bytes) -> Request | None:
    """Returns None for other APIs."""
    reader = Reader(frame[4:])
    header = reader.number(2), reader.number(2), reader.number(4), reader.string()
    api, version, _, _ = header
    if api not in (SHARE_FETCH, SHARE_ACKNOWLEDGE):
        return None
    skip_tags(reader)
    _group, member_id, epoch = reader.compact_string(), reader.compact_string(), reader.number(4)
    if api == SHARE_FETCH:
        _limits_and_acquire_mode = reader.take(20 + (version >= 2))
    _is_renewal = reader.take(version >= 2)
    acknowledgements = {}
    for partition in partitions(reader):
        for _ in structs(reader):
            span, types = offsets(reader), compact_bytes(reader)
            for index, offset in enumerate(span):
                acknowledgements[partition, offset] = types[index % len(types)]
    return Request(*header, member_id, epoch, acknowledgements)


def parse_response(request: Request, frame: bytes) -> Response:
    reader = Reader(frame[8:])
    skip_tags(reader)
    _throttle_ms = reader.number(4)
    response = Response(error_code(reader), {}, {})
    is_fetch = request.api == SHARE_FETCH
    if is_fetch or request.version >= 2:
        _lock_ms = reader.number(4)
    for partition in partitions(reader):
        if is_fetch:
            _fetch_error = error_code(reader)
        response.acknowledge_errors[partition] = error_code(reader)
        _current_leader = reader.take(8)
        skip_tags(reader)
        if is_fetch:
            _records = compact_bytes(reader)
            for _ in structs(reader):
                span, count = offsets(reader), reader.number(2)
                response.acquired.update(((partition, offset), count) for offset in span)
    return response

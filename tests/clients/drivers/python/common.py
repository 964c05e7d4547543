"""The command line and the line formats of ../README.md, for the drivers written in Python."""

import signal
import sys
from collections.abc import Callable, Iterable, Iterator
from types import SimpleNamespace

NULL = "NULL"


def field(text: str) -> bytes | None:
    return None if text == NULL else text.encode()


def text(field: bytes | None) -> str:
    return NULL if field is None else field.decode()


def input_records() -> Iterator[dict]:
    for line in sys.stdin:
        timestamp, key, value, headers = line.rstrip("\n").split("\t")
        pairs = [header.split("=") for header in headers.split(",") if header]
        yield {
            "timestamp": int(timestamp),
            "key": field(key),
            "value": field(value),
            "headers": [(name, field(value)) for name, value in pairs],
        }


def print_line(*fields: object) -> None:
    # One write, so that a driver that is killed leaves no half line.
    sys.stdout.write("\t".join(map(str, fields)) + "\n")
    sys.stdout.flush()


def print_record(partition, offset, timestamp, key, value, headers) -> None:
    pairs = ",".join(f"{name}={text(value)}" for name, value in headers or [])
    print_line("record", partition, offset, timestamp, text(key), text(value), pairs)


def print_owned(generation: int, partitions: Iterable[int]) -> None:
    print_line("owns", generation, " ".join(map(str, partitions)))


def security(job: SimpleNamespace, names: list[str]) -> dict[str, str]:
    """The settings that apply, under a client's names for each of these values."""
    protocol = "SASL_" * bool(job.mechanism) + ("SSL" if job.ca else "PLAINTEXT")
    values = [protocol, job.ca, job.identity, job.identity, job.mechanism, job.user, job.password]
    return {name: value for name, value in zip(names, values, strict=True) if value}


def librdkafka_security(job: SimpleNamespace) -> dict[str, str]:
    files = [f"ssl.{name}.location" for name in ("ca", "certificate", "key")]
    login = [f"sasl.{name}" for name in ("mechanism", "username", "password")]
    return security(job, ["security.protocol", *files, *login])


def until_terminated() -> Iterator[None]:
    signals = []
    signal.signal(signal.SIGTERM, lambda number, _: signals.append(number))
    while not signals:
        yield


def main(*verbs: Callable[[SimpleNamespace], None]) -> None:
    verb, broker, topic, *rest = sys.argv[1:]
    defaults = {"assignor": "range", "instance": None, "protocol": "classic", "pattern": None}
    defaults |= dict.fromkeys(["ca", "identity", "mechanism", "user", "password"])
    options = defaults | dict(option.split("=") for option in rest)
    {f.__name__: f for f in verbs}[verb](SimpleNamespace(broker=broker, topic=topic, **options))

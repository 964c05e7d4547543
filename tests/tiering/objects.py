"""A tiered partition's objects, read by the layout in docs/tiered-storage.md alone."""

import json
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from .store import Bucket

MANIFEST, DESCRIPTION = "manifest.json", "partition.json"


class Upload(NamedTuple):
    start: int
    end: int
    log: str
    """The key of its segment."""
    keys: frozenset[str]


class RemotePartition:
    """Raises OSError if an object goes while it is being read."""

    def __init__(self, bucket: Bucket, topic: str, partition: int) -> None:
        self.bucket = bucket
        self.keys = {
            key for key in bucket.sizes(f"{topic}/") if key.split("/")[2] == str(partition)
        }
        manifests = {key: bucket.get(key) for key in self.keys if key.endswith(MANIFEST)}
        self.uploads = finished_uploads(manifests)

    def log(self) -> bytes:
        return b"".join(self.bucket.get(upload.log) for upload in self.uploads)

    def faults(self) -> list[str]:
        return list(check_objects(self.keys, self.uploads))


def finished_uploads(manifests: Mapping[str, bytes]) -> list[Upload]:
    """In the order of their offsets. The objects of a damaged manifest belong to none."""
    uploads = []
    for key, text in manifests.items():
        folder = key.removesuffix(MANIFEST)
        try:
            manifest = json.loads(text.splitlines()[0])
            names = [MANIFEST, manifest["log"], *manifest["files"]]
            offsets = manifest["segment"]["name"]["from"], manifest["segment"]["end"]
        except (ValueError, KeyError):
            continue
        keys = frozenset(folder + name for name in names)
        uploads.append(Upload(*offsets, folder + manifest["log"], keys))
    return sorted(uploads)


def check_objects(keys: set[str], uploads: list[Upload]) -> Iterator[str]:
    """Once the brokers have swept, there are only whole uploads that follow each other."""
    for earlier, later in zip(uploads, uploads[1:], strict=False):
        if earlier.end != later.start:
            kind = "gap" if earlier.end < later.start else "overlap"
            yield f"{kind}: {earlier.log} ends at {earlier.end}, and the next is {later.log}"
    listed = {key for upload in uploads for key in upload.keys}
    yield from (f"missing object: {key}" for key in sorted(listed - keys))
    strays = sorted(key for key in keys - listed if not key.endswith(DESCRIPTION))
    yield from (f"stray object: {key}" for key in strays)

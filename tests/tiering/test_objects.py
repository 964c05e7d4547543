"""The check of a bucket must find each kind of fault."""

import json
import unittest

from .objects import check_objects, finished_uploads


def upload(start: int, end: int) -> dict[str, bytes]:
    segment = {"name": {"from": start}, "end": end}
    manifest = json.dumps({"segment": segment, "log": "N.log", "files": {"N.index": 0}})
    files = {"manifest.json": f"{manifest}\n0\n".encode(), "N.log": b"", "N.index": b""}
    return {f"t/id/0/{start}-{end}/{name}": content for name, content in files.items()}


def kinds(objects: dict[str, bytes]) -> set[str]:
    uploads = finished_uploads({k: v for k, v in objects.items() if k.endswith("manifest.json")})
    return {fault.split(":")[0] for fault in check_objects(set(objects), uploads)}


class Objects(unittest.TestCase):
    def setUp(self) -> None:
        self.objects = upload(10, 20) | upload(0, 10) | {"t/id/0/partition.json": b""}

    def test_uploads_that_follow_each_other_pass(self) -> None:
        self.assertEqual(kinds(self.objects), set())

    def test_gap(self) -> None:
        self.assertEqual(kinds(self.objects | upload(21, 30)), {"gap"})

    def test_second_upload_of_the_same_offsets(self) -> None:
        self.assertEqual(kinds(self.objects | upload(10, 15)), {"overlap"})

    def test_missing_index(self) -> None:
        del self.objects["t/id/0/0-10/N.index"]
        self.assertEqual(kinds(self.objects), {"missing object"})

    def test_upload_without_a_readable_manifest(self) -> None:
        self.objects["t/id/0/10-20/manifest.json"] = b"{\n"
        self.assertEqual(kinds(self.objects), {"stray object"})

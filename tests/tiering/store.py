"""SeaweedFS on loopback, and the few S3 requests with which a test looks into its bucket."""

import contextlib
import functools
import hashlib
import hmac
import http.client
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from urllib.parse import quote, urlencode
from xml.etree import ElementTree

from launcher.node import Address, Node
from launcher.system import DEADLINE_S, HOST, ROOT, Failure, free_port, run, wait_for

BUCKET, PREFIX, REGION = "tiers", "hayase", "us-east-1"
ACCESS_KEY, SECRET_KEY = "TESTACCESSKEY4711", "test-secret-key-0815"
BROKER_SETTINGS = {
    "remote.log.storage.system.enable": "true",
    "remote.log.storage.url": f"s3://{BUCKET}/{PREFIX}",
    "remote.log.manager.task.interval.ms": "200",
    "log.retention.check.interval.ms": "200",
}


@functools.cache
def weed() -> str:
    return run(ROOT / "ci/seaweedfs").strip()


def with_keys() -> list[str]:
    """Goes before a command. It gets the test's keys, and none of the user's AWS variables."""
    unset = [f"--unset={name}" for name in os.environ if name.startswith("AWS_")]
    keys = [f"AWS_ACCESS_KEY_ID={ACCESS_KEY}", f"AWS_SECRET_ACCESS_KEY={SECRET_KEY}"]
    return ["env", *unset, *keys, f"AWS_REGION={REGION}", f"NO_PROXY={HOST}", f"no_proxy={HOST}"]


def with_store(port: int) -> list[str]:
    """Goes before a broker's command. Without keys it would ask a cloud's metadata service."""
    return [*with_keys(), f"AWS_ENDPOINT=http://{HOST}:{port}"]


def signed_headers(method: str, host: str, path: str, query: str) -> dict[str, str]:
    """AWS Signature Version 4."""
    now, payload = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime()), "UNSIGNED-PAYLOAD"
    headers = {"host": host, "x-amz-content-sha256": payload, "x-amz-date": now}
    names, lines = ";".join(headers), [f"{name}:{value}" for name, value in headers.items()]
    request = "\n".join([method, path, query, *lines, "", names, payload])
    algorithm, scope = "AWS4-HMAC-SHA256", f"{now[:8]}/{REGION}/s3/aws4_request"
    text = "\n".join([algorithm, now, scope, hashlib.sha256(request.encode()).hexdigest()])
    digest = f"AWS4{SECRET_KEY}".encode()
    for part in [*scope.split("/"), text]:
        digest = hmac.digest(digest, part.encode(), "sha256")
    fields = f"Credential={ACCESS_KEY}/{scope}, SignedHeaders={names}, Signature={digest.hex()}"
    return headers | {"authorization": f"{algorithm} {fields}"}


class Bucket:
    """One connection. Keys are relative to the brokers' prefix. A refusal raises OSError."""

    def __init__(self, address: Address) -> None:
        self.host = "{}:{}".format(*address)
        self.connection = http.client.HTTPConnection(*address, timeout=DEADLINE_S)

    def request(
        self,
        method: str,
        key: str = "",
        query: Mapping[str, str] = {},
        body: bytes | None = None,
        headers: Mapping[str, str] = {},
    ) -> http.client.HTTPResponse:
        """Without a key it is for the bucket. The caller reads the whole response."""
        path = quote(f"/{BUCKET}/{PREFIX}/{key}" if key else f"/{BUCKET}")
        text = urlencode(sorted(query.items()), quote_via=quote)
        headers = {**headers, **signed_headers(method, self.host, path, text)}
        try:
            self.connection.request(method, f"{path}?{text}".rstrip("?"), body, headers)
            response = self.connection.getresponse()
        except OSError:
            self.connection.close()
            raise
        if response.status >= 300:
            raise OSError(f"{method} {path} got {response.status}: {response.read()!r}")
        return response

    def get(self, key: str) -> bytes:
        return self.request("GET", key).read()

    def put(self, key: str, body: bytes) -> None:
        self.request("PUT", key, body=body).read()

    def delete(self, key: str) -> None:
        self.request("DELETE", key).read()

    def listing(self, query: Mapping[str, str], key: str = "") -> ElementTree.Element:
        return ElementTree.fromstring(self.request("GET", key, query).read())

    def sizes(self, folder: str = "") -> dict[str, int]:
        """Of all objects whose keys begin so."""
        query, sizes = {"list-type": "2", "prefix": f"{PREFIX}/{folder}"}, {}
        while True:
            page = self.listing(query)
            for entry in page.iterfind("{*}Contents"):
                sizes[key_of(entry)] = int(entry.findtext("{*}Size", ""))
            if not (token := page.findtext("{*}NextContinuationToken")):
                return sizes
            query["continuation-token"] = token

    def unfinished_uploads(self) -> list[tuple[str, int]]:
        """The key and the number of parts of each multipart upload."""
        found = []
        for upload in self.listing({"uploads": ""}).iterfind("{*}Upload"):
            parts = self.listing({"uploadId": upload.findtext("{*}UploadId", "")}, key_of(upload))
            found.append((key_of(upload), len(parts.findall("{*}Part"))))
        return found


def key_of(entry: ElementTree.Element) -> str:
    return entry.findtext("{*}Key", "").removeprefix(f"{PREFIX}/")


@contextlib.contextmanager
def seaweedfs(home: Path, log: Path, enter: Sequence[object] = ()) -> Iterator[Address]:
    """Serves an empty bucket from the new directory `home`. `enter` goes before the command."""
    home.mkdir()
    parts = ["master", "volume", "filer", "s3"]
    ports = {f"{part}.port{kind}": free_port() for part in parts for kind in ("", ".grpc")}
    server = Node(0, (HOST, ports["s3.port"]), log)
    server.command = [
        *[*enter, *with_keys(), weed(), "-logtostderr", "server", f"-dir={home}"],
        *[f"-ip={HOST}", f"-ip.bind={HOST}", "-master.telemetry=false"],
        *(f"-{name}={port}" for name, port in ports.items()),
        *["-s3", "-s3.port.iceberg=0", "-master.peers=none"],
        *["-master.volumeSizeLimitMB=1024", "-volume.max=64"],
    ]
    bucket = Bucket(server.address)

    def takes_objects() -> bool:
        if server.process and server.process.poll() is not None:
            raise Failure(f"SeaweedFS did not start; see {log}")
        with contextlib.suppress(OSError):
            bucket.request("PUT").read()
        with contextlib.suppress(OSError):
            bucket.put("probe", bytes(1 << 20))
            bucket.delete("probe")
            return True
        return False

    server.start()
    try:
        wait_for("SeaweedFS", takes_objects)
        yield server.address
    finally:
        server.kill()
        # It makes these whatever its options say.
        for port in ports.values():
            for path in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                path.unlink()

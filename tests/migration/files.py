"""What a node's directories hold, in forms that can be compared."""

import hashlib
import re
from pathlib import Path

from chaos.check import segments, stored_bytes

from .deployment import Deployment, Server

# Not the metadata log, and not a folder that ends in -delete, -stray or -future.
PARTITION_FOLDER = re.compile(r"(?!__cluster_metadata-).+-\d+")


def contents(data: Path) -> dict[str, str]:
    """A digest of each file, and the name of each folder."""
    return {
        str(path.relative_to(data)): (
            "folder" if path.is_dir() else hashlib.sha1(path.read_bytes()).hexdigest()
        )
        for path in data.rglob("*")
    }


def segment_inodes(server: Server) -> dict[str, int]:
    """Of the segments that hold records."""
    return {
        str(segment.relative_to(server.data)): status.st_ino
        for log_dir in server.log_dirs
        for folder in log_dir.iterdir()
        if PARTITION_FOLDER.fullmatch(folder.name)
        for segment in segments(folder)
        if (status := segment.stat()).st_size
    }


def replica_logs(deployment: Deployment, topic: str, partition: int) -> list[bytes]:
    return [stored_bytes(b.partition_folder(topic, partition)) for b in deployment.brokers]

"""Counts what each feature has done during a run, so that one that was idle fails the run."""

import contextlib
from collections import Counter
from collections.abc import Sequence

from launcher.metrics import scrape, total

from .stage import Machine

HTTP_PORT = 9404
METRICS = {
    "journal write": "hayase_journal_appends_total",
    "directory move": "hayase_replica_moves_total",
    "upload": "hayase_remote_uploaded_bytes_total",
    "download": "hayase_remote_downloaded_bytes_total",
    "shard move": "hayase_partition_shard_moves_total",
    "connection move": "hayase_connection_shard_moves_total",
    "compaction": "hayase_compactions_total",
    "transaction commit": "hayase_transaction_commits_total",
    "transaction abort": "hayase_transaction_aborts_total",
    "share delivery": "hayase_share_deliveries_total",
    "share redelivery": "hayase_share_redeliveries_total",
    "login": "hayase_handshakes_total",
    "denial": "hayase_denials_total",
}
LOG_LINES = {"rebalancing": "automatic rebalancing: reassigning"}


class Activity:
    """What a broker does between its last scrape and its end is missed."""

    def __init__(self, nodes: Sequence[Machine]) -> None:
        self.nodes = nodes
        self.by_process: dict[tuple[int, int], Counter[str]] = {}
        self.at_start: Counter[str] = Counter()

    def sample(self) -> None:
        for node in self.nodes:
            with contextlib.suppress(OSError):
                page = scrape((node.network.host, HTTP_PORT))
                counts = {what: int(total(page, name)) for what, name in METRICS.items()}
                self.by_process[node.id, node.starts] = Counter(counts)

    def counts(self) -> dict[str, int]:
        logs = "".join(node.log.read_text(errors="replace") for node in self.nodes)
        logged = Counter({what: logs.count(line) for what, line in LOG_LINES.items()})
        counts = sum(self.by_process.values(), logged) - self.at_start
        return {what: counts[what] for what in METRICS | LOG_LINES}

    def start_counting(self) -> None:
        self.at_start = Counter(self.counts())

    def idle(self) -> list[str]:
        return [what for what, count in self.counts().items() if not count]

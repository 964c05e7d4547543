"""Reads a broker's metrics page."""

import contextlib
import http.client
import re

from .node import Address
from .system import DEADLINE_S


def scrape(address: Address) -> str:
    with contextlib.closing(http.client.HTTPConnection(*address, timeout=DEADLINE_S)) as server:
        server.request("GET", "/metrics")
        return server.getresponse().read().decode()


def total(page: str, name: str, label: str = "") -> float:
    """The sum of a metric's series, or of those with that label."""
    series = re.findall(rf"^{name}({{.*}})? (\S+)$", page, re.MULTILINE)
    return sum(float(value) for labels, value in series if label in labels)

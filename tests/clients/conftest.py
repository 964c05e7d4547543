"""Fixtures for the tests that run real clients against the `hayase` binary."""

import contextlib

import pytest

pytest.register_assert_rewrite("harness")

from harness.brokers import Cluster, kind_of_broker  # noqa: E402
from harness.groups import Feeder, Group  # noqa: E402
from harness.secured import secured_broker  # noqa: E402


def pytest_addoption(parser):
    parser.addoption(
        "--against-kafka",
        action="store_true",
        help="run the tests against Apache Kafka, to tell a wrong test from a wrong broker",
    )


def pytest_collection_modifyitems(config, items):
    if config.getoption("--against-kafka"):
        items[:] = [item for item in items if not item.get_closest_marker("hayase_only")]


@contextlib.contextmanager
def running_broker(request, tmp_path_factory):
    """A broker with the `SETTINGS` of the test's module."""
    kind = kind_of_broker(request)
    with kind(tmp_path_factory.mktemp("broker"), getattr(request.module, "SETTINGS", {})) as broker:
        yield broker


@pytest.fixture
def broker(request, tmp_path_factory):
    """A broker of the test's own, which it may stop and start."""
    with running_broker(request, tmp_path_factory) as broker:
        yield broker


@pytest.fixture(scope="module")
def shared_broker(request, tmp_path_factory):
    with running_broker(request, tmp_path_factory) as broker:
        yield broker


@pytest.fixture(scope="module")
def secured(request, tmp_path_factory):
    with secured_broker(kind_of_broker(request), tmp_path_factory.mktemp("secured")) as secured:
        yield secured


@pytest.fixture
def cluster(request, tmp_path_factory):
    home = tmp_path_factory.mktemp("cluster")
    with Cluster(kind_of_broker(request), home, request.module.SETTINGS) as cluster:
        yield cluster


@pytest.fixture
def feeder(broker):
    with Feeder(broker) as feeder:
        yield feeder


@pytest.fixture
def group(broker, feeder, tmp_path):
    with Group(broker, feeder, tmp_path) as group:
        yield group

"""An image in a Podman store that lasts for one run. ci/image-check starts these tests."""

import os

import pytest
from podman import IMAGE, PACKAGING, log_of, podman


@pytest.fixture(scope="session", autouse=True)
def image(tmp_path_factory):
    home = tmp_path_factory.mktemp("podman")
    files = {
        "CONTAINERS_STORAGE_CONF": f"""
            [storage]
            driver = "overlay"
            graphroot = "{home}/store"
            runroot = "{home}/run"
        """,
        # Podman's own default limits may be above those of this machine.
        "CONTAINERS_CONF": f"""
            [containers]
            default_ulimits = []
            [engine]
            runtime = "runc"
            tmp_dir = "{home}/tmp"
            [network]
            network_backend = "netavark"
            network_config_dir = "{home}/networks"
        """,
    }
    for variable, text in files.items():
        (home / variable).write_text(text)
        os.environ[variable] = str(home / variable)
    context = f"--build-context=static={os.environ['STATIC_ROOT']}"
    # The OCI format has no field for a health check.
    options = ["--format=docker", "--pull=never", f"--file={PACKAGING}/Dockerfile", context]
    podman("build", *options, f"--tag={IMAGE}", PACKAGING.parent)
    yield
    podman("rmi", "--all", "--force")


@pytest.fixture(autouse=True)
def no_containers_left():
    yield
    for container in podman("ps", "--all", "--format={{.Names}}").split():
        print(f"== {container}\n{log_of(container)}")
    podman("rm", "--all", "--force", "--time=0")
    podman("volume", "rm", "--all")
    podman("network", "prune", "--force")

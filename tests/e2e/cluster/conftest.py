"""Nodes that share a real S3 server and a real registry. They run QEMU."""

import pytest

from tests.rigs.cluster import running_cluster
from tests.rigs.oci import busybox_image
from tests.rigs.registry import running_registry


@pytest.fixture(scope="package")
def registry(tmp_path_factory):
    with running_registry(tmp_path_factory.mktemp("registry")) as registry:
        yield registry


@pytest.fixture(scope="package")
def busybox(registry):
    return registry.push("busybox:1", busybox_image())


@pytest.fixture
def cluster(tmp_path, s3):
    with running_cluster(tmp_path, s3) as cluster:
        yield cluster


@pytest.fixture
def fleet(cluster):
    return cluster.fleet

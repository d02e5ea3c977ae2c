import pytest

from aenv_workers.store.buckets.folder import FolderBucket
from aenv_workers.store.extents import Extents
from aenv_workers.store.repository import Repository
from aenv_workers.store.staging import Staging


@pytest.fixture
def staging(tmp_path):
    staging = Staging(tmp_path / "staging")
    staging.prepare()
    return staging


@pytest.fixture
def repository(tmp_path):
    repository = Repository(FolderBucket(tmp_path / "repository"))
    repository.bucket.prepare()
    return repository


@pytest.fixture
def add_layer(staging, tmp_path):
    def add(content):
        (file := tmp_path / "new").write_bytes(content)
        with file.open("rb") as opened:
            return staging.add_layer(file, Extents.of_sparse_file(opened.fileno()))

    return add

import random

import pytest

from aenv_broker.errors import StorageError
from aenv_workers.boot_files import sets
from aenv_workers.store.buckets.folder import FolderBucket
from aenv_workers.store.formats import FileSet, StoredFile
from aenv_workers.store.repository import Repository


@pytest.fixture
def repository(tmp_path):
    (bucket := FolderBucket(tmp_path / "repository")).prepare()
    return Repository(bucket)


def stored(repository, file, content):
    file.parent.mkdir(parents=True)
    file.write_bytes(content)
    sets.upload(file, (files := sets.describe([file])).layers[0], repository)
    return files


@pytest.mark.parametrize("size", [1, 4096, 4097, 256 << 10, (17 << 20) + 5])
def test_a_file_comes_back_as_it_was(tmp_path, repository, size):
    content = (random.Random(size).randbytes(512 << 10) * 35)[:size]  # equal chunks are stored once
    files = stored(repository, tmp_path / "cache/entry/vmlinux", content)
    sets.download(files, repository, tmp_path)
    assert (tmp_path / "vmlinux").read_bytes() == content


def test_a_hosts_own_file_is_used_only_if_it_is_the_fleets(tmp_path, repository):
    fleets = stored(repository, tmp_path / "theirs/entry/vmlinux", b"6.12.1")
    stored(repository, tmp_path / "ours/newer/vmlinux", b"6.12.2")
    assert sets.local_copy(tmp_path / "ours", fleets, "vmlinux") is None
    stored(repository, same := tmp_path / "ours/same/vmlinux", b"6.12.1")
    assert sets.local_copy(tmp_path / "ours", fleets, "vmlinux") == same


def test_a_set_cannot_name_a_file_outside_its_folder():
    files = FileSet(files={"../escape": StoredFile(layer="file-1", size=1)})
    with pytest.raises(StorageError, match="not a plain one"):
        FileSet.decode(files.encode(), "the set")

"""What a repository relies on, in a folder and in a real S3 server."""

import pytest

from aenv_broker.errors import ConfigError, RepositoryUnavailable
from aenv_workers.store.buckets.folder import FolderBucket
from aenv_workers.store.repository import Repository
from tests.rigs.s3 import open_bucket


@pytest.fixture(params=["folder", "s3", "s3 with a prefix"])
def bucket(request, tmp_path):
    if request.param == "folder":
        (bucket := FolderBucket(tmp_path / "bucket")).prepare()
        return bucket
    prefix = "/team/aenv/" if "prefix" in request.param else ""
    return open_bucket(request.getfixturevalue("s3").new_bucket() | {"prefix": prefix})


def test_objects_are_read_whole_and_in_part(bucket):
    bucket.put("a/b/c", b"0123456789")
    bucket.put("a/empty", b"")
    spans = (None, range(2, 5), range(8, 20), range(10, 12))
    assert [bucket.get("a/b/c", span) for span in spans] == [b"0123456789", b"234", b"89", b""]
    assert [bucket.get(key) for key in ("a/empty", "a/absent", "no/such/one")] == [b"", None, None]


def test_only_the_first_of_two_additions_is_kept(bucket):
    assert [bucket.add("a/b", content) for content in (b"first", b"second")] == [True, False]
    assert (bucket.get("a/b"), [listed.key for listed in bucket.list("a")]) == (b"first", ["a/b"])


def test_a_listing_shows_one_folder_and_notices_replacements(bucket):
    for key in ("a/one", "a/deep/two", "ab/other"):
        bucket.put(key, b"old")
    before = set(bucket.list("a"))
    assert {(listed.key, listed.size) for listed in before} == {("a/one", 3), ("a/deep/two", 3)}
    bucket.put("a/one", b"new")
    assert [listed.key for listed in set(bucket.list("a")) - before] == ["a/one"]
    for _ in range(2):
        bucket.delete("a/deep/two")
    assert [listed.key for listed in bucket.list("a")] == ["a/one"]
    assert list(bucket.list("nothing")) == []


def test_trouble_with_s3_is_named_and_keeps_the_secret(s3):
    settings = s3.new_bucket()
    with pytest.raises(RepositoryUnavailable, match="SignatureDoesNotMatch") as refused:
        open_bucket(settings | {"secret_access_key": "a-wrong-secret"})
    assert "a-wrong-secret" not in str(refused.value)
    with pytest.raises(ConfigError, match="Invalid endpoint"):
        open_bucket(settings | {"endpoint": "no scheme"})
    bucket = open_bucket(settings)
    with s3.down(), pytest.raises(RepositoryUnavailable, match=settings["bucket"]):
        bucket.get("a/b")


def test_a_replacement_never_brings_back_what_was_deleted(bucket):
    bucket.put("a/there", b"old")
    for key in ("a/there", "a/deleted"):
        bucket.replace(key, b"new")
    assert (bucket.get("a/there"), bucket.get("a/deleted")) == (b"new", None)


def test_nor_does_one_that_a_snapshots_deletion_overtakes(s3, monkeypatch):
    repository = Repository(bucket := open_bucket(s3.new_bucket()))
    bucket.put(key := "snapshots/snap-1", b"old")
    look = bucket._s3.head_object

    def look_and_lose(**arguments):
        found = look(**arguments)
        repository.delete_snapshot("snap-1")
        return found

    monkeypatch.setattr(bucket._s3, "head_object", look_and_lose)
    for _ in range(2):
        bucket.replace(key, b"new")
        assert (repository.has_snapshot("snap-1"), repository.manifest("snap-1")) == (False, None)
    assert (repository.snapshot_ids(), bucket.can_replace) == (set(), True)


def test_nothing_is_replaced_on_a_server_that_ignores_the_condition(s3):
    (bucket := open_bucket(s3.new_bucket())).put("a/b", b"old")

    def drop_condition(params, **_):
        params["headers"].pop("If-Match", None)

    bucket._s3.meta.events.register("before-call.s3.PutObject", drop_condition)
    bucket.replace("a/b", b"new")
    assert (bucket.get("a/b"), bucket.can_replace, [*bucket.list("upkeep")]) == (b"old", False, [])


def test_many_are_deleted_at_once(bucket):
    for key in (keys := ["a/1", "a/2 <&>", "a/deep/3", "a/kept"]):
        bucket.put(key, b"")
    bucket.delete_all([*keys[:-1], "a/absent"])
    assert [listed.key for listed in bucket.list("a")] == ["a/kept"]

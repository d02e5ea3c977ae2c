"""What a repository relies on, in a folder and in real S3 servers, under the documented policy."""

from datetime import timedelta

import botocore.auth
import pytest
from botocore.exceptions import ClientError

from aenv_broker.errors import ConfigError, RepositoryRefused, RepositoryUnavailable
from aenv_broker.settings import S3Settings
from aenv_workers.store.buckets.folder import FolderBucket
from aenv_workers.store.buckets.s3 import RIGHTS, S3Bucket
from aenv_workers.store.repository import Repository
from tests.rigs.s3 import SeaweedServer, documented_policy, open_bucket, running_s3


@pytest.fixture(scope="module")
def seaweedfs(tmp_path_factory):
    with running_s3(tmp_path_factory.mktemp("seaweedfs"), kind=SeaweedServer) as server:
        yield server


@pytest.fixture(params=["folder", "minio", "minio with a prefix", "seaweedfs"])
def bucket(request, tmp_path, monkeypatch):
    if request.param == "folder":
        (bucket := FolderBucket(tmp_path / "bucket")).prepare()
        return bucket
    if request.param == "seaweedfs":
        return open_bucket(request.getfixturevalue("seaweedfs").new_bucket())
    settings = (s3 := request.getfixturevalue("s3")).new_bucket()
    policy = documented_policy(settings["bucket"])
    if "prefix" in request.param:
        settings["prefix"] = "/team/aenv/"
        policy["Statement"][1]["Resource"] = [f"arn:aws:s3:::{settings['bucket']}/team/aenv/*"]
    return open_bucket(s3.limited(settings, policy, monkeypatch))


def test_objects_are_read_whole_and_in_part(bucket):
    bucket.put("a/b/c", b"0123456789")
    bucket.put("a/empty", b"")
    spans = (None, range(2, 5), range(8, 20), range(10, 12))
    assert [bucket.get("a/b/c", span) for span in spans] == [b"0123456789", b"234", b"89", b""]
    assert [bucket.get(key) for key in ("a/empty", "a/absent", "no/such/one")] == [b"", None, None]


def test_only_the_first_of_two_additions_is_kept(bucket):
    assert [bucket.add("a/b", content) for content in (b"first", b"second")] == [True, False]
    assert (bucket.get("a/b"), [listed.key for listed in bucket.list("a")]) == (b"first", ["a/b"])


def test_an_addition_that_is_sent_twice_is_still_the_first(s3):
    def once_more(attempts, **_):
        return 0 if attempts == 1 else None

    bucket = open_bucket(s3.new_bucket())
    bucket._s3.meta.events.register_first("needs-retry.s3.PutObject", once_more)
    assert [bucket.add("a/b", b"same") for _ in range(2)] == [True, False]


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
    with pytest.raises(
        RepositoryRefused, match=r"secret_access_key.*SignatureDoesNotMatch"
    ) as refused:
        open_bucket(settings | {"secret_access_key": "a-wrong-secret"})
    assert "a-wrong-secret" not in str(refused.value)
    with pytest.raises(ConfigError, match="Invalid endpoint"):
        open_bucket(settings | {"endpoint": "no scheme"})
    bucket = open_bucket(settings)
    with s3.down(), pytest.raises(RepositoryUnavailable, match=settings["bucket"]) as outage:
        bucket.get("a/b")
    assert (outage.value.retryable, refused.value.retryable) == (True, False)


@pytest.mark.parametrize("right", RIGHTS)
def test_each_right_is_tried_and_the_trial_leaves_nothing(s3, monkeypatch, right):
    policy = documented_policy((settings := s3.new_bucket())["bucket"])
    assert tuple(each for rule in policy["Statement"] for each in rule["Action"]) == RIGHTS
    for rule in policy["Statement"]:
        rule["Action"] = [each.replace(right, "s3:GetBucketTagging") for each in rule["Action"]]
    with pytest.raises(RepositoryRefused, match=f"allow the node .*{right}"):
        open_bucket(s3.limited(settings, policy, monkeypatch))
    assert not list(open_bucket(settings).list("upkeep"))


def test_seaweedfs_holds_its_users_to_the_policy_too(seaweedfs):
    settings = seaweedfs.new_bucket()
    seaweedfs.client().create_bucket(Bucket="anothers")
    with pytest.raises(RepositoryRefused, match="allow the node"):
        open_bucket(settings | {"bucket": "anothers"})
    with pytest.raises(RepositoryRefused, match="or create that bucket"):
        open_bucket(settings | {"bucket": "bucket-misspelt"})


def test_a_skewed_clock_is_named(s3, monkeypatch):
    bucket, now = open_bucket(s3.new_bucket()), botocore.auth.get_current_datetime
    monkeypatch.setattr(botocore.auth, "get_current_datetime", lambda: now() + timedelta(hours=1))
    with pytest.raises(RepositoryRefused, match="synchronise this host's clock"):
        bucket.get("a/b")


def test_only_a_servers_first_bucket_is_created(tmp_path):
    with running_s3(tmp_path / "s3") as s3:
        open_bucket(s3.settings_for("aenv"))
        for name in ("aevn", "not a name"):
            with pytest.raises(RepositoryRefused, match=r"correct storage\.overlaybd\.s3\.bucket"):
                open_bucket(s3.settings_for(name))
        assert [each["Name"] for each in s3.client().list_buckets()["Buckets"]] == ["aenv"]


def refusing_a_batch(status, code):
    def refuse(**_):
        reply = {"Error": {"Code": code}, "ResponseMetadata": {"HTTPStatusCode": status}}
        raise ClientError(reply, "DeleteObjects")

    return refuse


@pytest.mark.parametrize(
    "refusal", [(400, "InvalidArgument"), (403, "SignatureDoesNotMatch"), (405, "MethodNotAllowed")]
)
def test_a_server_that_takes_no_batch_of_deletions_can_be_used(s3, refusal):
    bucket = S3Bucket(S3Settings(**s3.new_bucket()))
    events, batch = bucket._s3.meta.events, "before-parameter-build.s3.DeleteObjects"
    events.register(batch, refusing_a_batch(*refusal))
    bucket.prepare()
    assert not list(bucket.list("upkeep"))


def test_an_outage_is_not_taken_for_a_lack_of_batches(s3):
    bucket = open_bucket(s3.new_bucket())
    events, batch = bucket._s3.meta.events, "before-parameter-build.s3.DeleteObjects"
    events.register(batch, refusing_a_batch(503, "SlowDown"))
    with pytest.raises(RepositoryUnavailable, match="is unavailable"):
        bucket.delete_all(["a/b"])


def test_a_server_that_differs_as_google_cloud_storage_does(s3):
    def answer_404_if_missing(params, **_):
        if not direct.list_objects_v2(Bucket=params["Bucket"], Prefix=params["Key"])["KeyCount"]:
            raise ClientError({"Error": {"Code": "NoSuchKey"}}, "DeleteObject")

    def ignore_conditions(params, **_):
        for name in params.keys() & {"IfMatch", "IfNoneMatch"}:
            del params[name]

    bucket, direct = S3Bucket(S3Settings(**s3.new_bucket())), s3.client()
    for operation, fault in {
        "DeleteObject": answer_404_if_missing,
        "DeleteObjects": refusing_a_batch(501, "NotImplemented"),
        "PutObject": ignore_conditions,
    }.items():
        bucket._s3.meta.events.register(f"before-parameter-build.s3.{operation}", fault)
    bucket.prepare()
    assert [bucket.add("a/b", content) for content in (b"first", b"second")] == [True, False]
    bucket.replace("a/b", b"new")
    assert (bucket.get("a/b"), bucket.can_replace) == (b"first", False)
    bucket.delete("a/absent")
    bucket.delete_all(["a/absent", "a/b"])
    assert not direct.list_objects_v2(Bucket=bucket._name)["KeyCount"]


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

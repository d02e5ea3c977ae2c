"""A bucket in S3, or in a server that speaks it."""

import base64
import hashlib
import secrets
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property
from http import HTTPStatus
from typing import Any

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError, ParamValidationError
from urllib3.exceptions import HTTPError

from aenv_broker.errors import ConfigError, RepositoryRefused, RepositoryUnavailable
from aenv_broker.settings import S3Settings
from aenv_workers.store.buckets import Listed

RIGHTS = "s3:ListBucket", "s3:GetObject", "s3:PutObject", "s3:DeleteObject"

_DEFAULT_REGION = "us-east-1"
_DELETIONS_AT_ONCE = 8
_GRANT = f"allow the node {', '.join(RIGHTS)}"
_CHECK_KEYS = "correct storage.overlaybd.s3.access_key_id and secret_access_key"
_CHECK_NAME = "correct storage.overlaybd.s3.bucket, or create that bucket"
_CHECK_REGION = "set storage.overlaybd.s3.region to the bucket's"
_REMEDIES = {
    "AuthorizationHeaderMalformed": _CHECK_REGION,
    "ExpiredToken": "renew the node's credentials",
    "InvalidAccessKeyId": _CHECK_KEYS,
    "InvalidBucketName": _CHECK_NAME,
    "NoSuchBucket": _CHECK_NAME,
    "PermanentRedirect": _CHECK_REGION,
    "RequestTimeTooSkewed": "synchronise this host's clock and the server's, as with chrony",
    "SignatureDoesNotMatch": _CHECK_KEYS,
}
_ABSENT = "404", "NoSuchKey"
_NOT_REPLACED = *_ABSENT, "PreconditionFailed", "ConditionalRequestConflict"
# Some servers lack batches, some reject the checksum that boto3 must add to one, and SeaweedFS
# wants the right to delete on the bucket itself.
_NO_BATCHES = (
    HTTPStatus.BAD_REQUEST,
    HTTPStatus.FORBIDDEN,
    HTTPStatus.METHOD_NOT_ALLOWED,
    HTTPStatus.NOT_IMPLEMENTED,
)
# Callers decide how long an outage may last, so one call gives up soon.
_CONFIG = Config(
    connect_timeout=3,
    read_timeout=10,
    retries={"mode": "standard", "total_max_attempts": 2},
    max_pool_connections=64,
    # Not every server knows the newer checksums. We send an MD5, and verify all that we read.
    request_checksum_calculation="when_required",
    response_checksum_validation="when_required",
)


class S3Bucket:
    is_remote, can_replace = True, True

    def __init__(self, settings: S3Settings) -> None:
        self._name = settings.bucket or ""
        self._prefix = f"{settings.prefix.strip('/')}/".lstrip("/")
        self.location = f"s3://{self._name}/{self._prefix}".rstrip("/")
        try:
            self._s3 = boto3.Session(
                settings.access_key_id, settings.secret_access_key, region_name=settings.region
            ).client("s3", endpoint_url=settings.endpoint, config=_CONFIG)
        except (BotoCoreError, ValueError) as error:
            raise ConfigError(f"storage.overlaybd.s3 cannot be used: {error}") from None
        self._s3.meta.events.register("before-call.s3.DeleteObjects", _add_md5)
        self.endpoint = self._s3.meta.endpoint_url
        self._deletes_batches = True

    def prepare(self) -> None:
        """It tries each right. Deleting comes before writing, so that nothing is left behind."""
        with self._reaching():
            try:
                self._s3.list_objects_v2(Bucket=self._name, Prefix=self._prefix, MaxKeys=1)
            except self._s3.exceptions.NoSuchBucket:
                if not self._create_if_first():
                    raise
        self.delete(key := _scratch_key())
        self.get(key)
        self.put(key, b"")
        self.delete_all([key])

    def get(self, key: str, span: range | None = None) -> bytes | None:
        part: Any = {"Range": f"bytes={span.start}-{span.stop - 1}"} if span else {}
        with self._reaching():
            try:
                found = self._s3.get_object(Bucket=self._name, Key=self._prefix + key, **part)
            except ClientError as error:
                if _code(error) == "NoSuchKey":
                    return None
                if _code(error) == "InvalidRange":
                    return b""
                raise
            return found["Body"].read()

    def put(self, key: str, content: bytes) -> None:
        with self._reaching():
            self._put(key, content)

    def add(self, key: str, content: bytes) -> bool:
        """Where the condition is unknown or ignored, two at the same instant may both succeed."""
        if self.get(key, range(1)) is not None:
            return False
        with self._reaching():
            try:
                self._put(key, content, IfNoneMatch="*")
            except ClientError as error:
                if _code(error) == "PreconditionFailed":
                    # What is there may be from our own first attempt, whose answer was lost.
                    was_retried = error.response["ResponseMetadata"]["RetryAttempts"] > 0
                    return was_retried and self.get(key) == content
                if _code(error) != "NotImplemented":
                    raise
                self._put(key, content)
        return True

    def delete(self, key: str) -> None:
        with self._reaching():
            try:
                self._s3.delete_object(Bucket=self._name, Key=self._prefix + key)
            except ClientError as error:
                if _code(error) not in _ABSENT:  # which Google Cloud Storage says, and S3 does not
                    raise

    def replace(self, key: str, content: bytes) -> None:
        with self._reaching():
            if not self._heeds_if_match:
                self.can_replace = False
                return
            try:
                found = self._s3.head_object(Bucket=self._name, Key=self._prefix + key)
                if found["ContentLength"]:
                    self._put(key, content, IfMatch=found["ETag"])
            except ClientError as error:
                if _code(error) not in _NOT_REPLACED:
                    raise

    def delete_all(self, keys: Sequence[str]) -> None:
        if self._deletes_batches:
            with self._reaching():
                try:
                    return self._delete_batch(keys)
                except ClientError as error:
                    if _code(error) != "AccessDenied" and _status(error) not in _NO_BATCHES:
                        raise
        with ThreadPoolExecutor(_DELETIONS_AT_ONCE, "deletion") as threads:
            list(threads.map(self.delete, keys))
        self._deletes_batches = False
        return None

    def free_bytes(self) -> None:
        return None

    def list(self, folder: str) -> Iterator[Listed]:
        pages = self._s3.get_paginator("list_objects_v2")
        with self._reaching():
            for page in pages.paginate(Bucket=self._name, Prefix=f"{self._prefix}{folder}/"):
                for found in page.get("Contents", ()):
                    key = found["Key"].removeprefix(self._prefix)
                    yield Listed(
                        key, found["Size"], found["ETag"], found["LastModified"].timestamp()
                    )

    def _put(self, key: str, content: bytes, **conditions: Any) -> None:
        md5 = _md5(content)
        self._s3.put_object(
            Bucket=self._name, Key=self._prefix + key, Body=content, ContentMD5=md5, **conditions
        )

    def _delete_batch(self, keys: Sequence[str]) -> None:
        batch: Any = {"Objects": [{"Key": self._prefix + key} for key in keys], "Quiet": True}
        for failure in self._s3.delete_objects(Bucket=self._name, Delete=batch).get("Errors", ()):
            if (code := failure.get("Code", "")) not in _ABSENT:
                reply: Any = {"Error": {"Code": code, "Message": failure.get("Key")}}
                raise ClientError(reply, "DeleteObjects")

    @cached_property
    def _heeds_if_match(self) -> bool:
        """Some servers write whatever the condition says."""
        self._put(key := _scratch_key(), b"")
        try:
            self._put(key, b"", IfMatch=f'"{"0" * 32}"')
        except ClientError as error:
            if _code(error) == "PreconditionFailed":
                return True
            if _code(error) != "NotImplemented":
                raise
        finally:
            self.delete(key)
        return False

    def _create_if_first(self) -> bool:
        """Only a server that has no bucket gets one, as there no name can have been misspelt."""
        try:
            names = [bucket.get("Name") for bucket in self._s3.list_buckets().get("Buckets", ())]
            if not names:
                self._create()
        except ClientError as error:
            if _remedy(error):
                return False
            raise
        return not names or self._name in names  # as another node has just made it

    def _create(self) -> None:
        region, where = self._s3.meta.region_name, dict[str, Any]()
        if region not in (_DEFAULT_REGION, "aws-global"):
            where["CreateBucketConfiguration"] = {"LocationConstraint": region}
        try:
            self._s3.create_bucket(Bucket=self._name, **where)
        except ClientError as error:
            if _code(error) not in ("BucketAlreadyOwnedByYou", "BucketAlreadyExists"):
                raise  # else another node has just made it

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except (BotoCoreError, ClientError, HTTPError) as error:
            if remedy := _remedy(error):
                raise RepositoryRefused(
                    f"{self.location} cannot be used: {remedy} ({error})"
                ) from None
            raise RepositoryUnavailable(f"S3 is unavailable at {self.location}: {error}") from None


def _remedy(error: Exception) -> str | None:
    """None if it may pass by itself."""
    if isinstance(error, ClientError):
        is_denied = _status(error) == HTTPStatus.FORBIDDEN or _code(error) == "AccessDenied"
        return _REMEDIES.get(_code(error), _GRANT if is_denied else None)
    if isinstance(error, NoCredentialsError):
        return _CHECK_KEYS
    if isinstance(error, ParamValidationError):
        return _CHECK_NAME
    if "CERTIFICATE_VERIFY_FAILED" in str(error):
        return (
            "use a host name that the server's certificate lists, and name its CA in AWS_CA_BUNDLE"
        )
    return None


def _scratch_key() -> str:
    return f"upkeep/check-{secrets.token_hex(8)}"


def _md5(content: bytes) -> str:
    return base64.b64encode(hashlib.md5(content, usedforsecurity=False).digest()).decode()


def _add_md5(params: dict[str, Any], **_: object) -> None:
    """boto3 has no argument for it, and older servers refuse a batch without it."""
    params["headers"]["Content-MD5"] = _md5(params["body"])


def _status(error: ClientError) -> int | None:
    return error.response.get("ResponseMetadata", {}).get("HTTPStatusCode")


def _code(error: ClientError) -> str:
    return error.response.get("Error", {}).get("Code", "")

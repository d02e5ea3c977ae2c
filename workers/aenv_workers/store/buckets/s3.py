"""A bucket in S3, or in a server that speaks it."""

import base64
import hashlib
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError
from urllib3.exceptions import HTTPError

from aenv_broker.errors import ConfigError, RepositoryUnavailable
from aenv_broker.settings import S3Settings
from aenv_workers.store.buckets import Listed

_DEFAULT_REGION = "us-east-1"
_NOT_REPLACED = "404", "NoSuchKey", "PreconditionFailed", "ConditionalRequestConflict"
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

    def prepare(self) -> None:
        with self._reaching():
            try:
                self._s3.list_objects_v2(Bucket=self._name, Prefix=self._prefix, MaxKeys=1)
            except self._s3.exceptions.NoSuchBucket:
                self._create()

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
        with self._reaching():
            try:
                self._put(key, content, IfNoneMatch="*")
            except ClientError as error:
                if _code(error) == "PreconditionFailed":
                    return False
                if _code(error) != "NotImplemented":
                    raise
                # On such a server, two writes at the same instant may both succeed.
                if self.get(key, range(1)) is not None:
                    return False
                self._put(key, content)
        return True

    def delete(self, key: str) -> None:
        with self._reaching():
            self._s3.delete_object(Bucket=self._name, Key=self._prefix + key)

    def replace(self, key: str, content: bytes) -> None:
        with self._reaching():
            try:
                found = self._s3.head_object(Bucket=self._name, Key=self._prefix + key)
                self.can_replace = self._heeds_if_match
                if self.can_replace and found["ContentLength"]:
                    self._put(key, content, IfMatch=found["ETag"])
            except ClientError as error:
                if _code(error) not in _NOT_REPLACED:
                    raise

    def delete_all(self, keys: Sequence[str]) -> None:
        objects: Any = [{"Key": self._prefix + key} for key in keys]
        with self._reaching():
            batch: Any = {"Objects": objects, "Quiet": True}
            reply = self._s3.delete_objects(Bucket=self._name, Delete=batch)
        if refusals := reply.get("Errors"):
            why = f"{refusals[0].get('Key')}: {refusals[0].get('Code')}"
            raise RepositoryUnavailable(f"S3 at {self.location} does not delete {why}")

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

    @cached_property
    def _heeds_if_match(self) -> bool:
        """A server that does not know the header may just ignore it."""
        self._put(key := f"upkeep/trial-{secrets.token_hex(8)}", b"")
        try:
            self._put(key, b"", IfMatch=f'"{"0" * 32}"')
        except ClientError as error:
            if _code(error) not in ("PreconditionFailed", "NotImplemented"):
                raise
            return _code(error) == "PreconditionFailed"
        finally:
            self.delete(key)
        return False

    def _put(self, key: str, content: bytes, **conditions: Any) -> None:
        md5 = _md5(content)
        self._s3.put_object(
            Bucket=self._name, Key=self._prefix + key, Body=content, ContentMD5=md5, **conditions
        )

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
            raise RepositoryUnavailable(f"S3 is unavailable at {self.location}: {error}") from None


def _md5(content: bytes) -> str:
    return base64.b64encode(hashlib.md5(content, usedforsecurity=False).digest()).decode()


def _add_md5(params: dict[str, Any], **_: object) -> None:
    """boto3 has no argument for it, and older servers refuse a batch without it."""
    params["headers"]["Content-MD5"] = _md5(params["body"])


def _code(error: ClientError) -> str:
    return error.response.get("Error", {}).get("Code", "")

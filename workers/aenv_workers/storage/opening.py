"""Finding the repository that the settings name."""

from pathlib import Path

from aenv_broker.home import Home
from aenv_broker.settings import StorageSettings
from aenv_workers.storage.buckets.folder import FolderBucket
from aenv_workers.storage.repository import Repository


def open_repository(settings: StorageSettings) -> Repository:
    if settings.overlaybd.s3.bucket:
        from aenv_workers.storage.buckets.s3 import S3Bucket  # boto3 is slow to import

        return Repository(S3Bucket(settings.overlaybd.s3))
    return Repository(FolderBucket(repository_folder(settings)))


def repository_folder(settings: StorageSettings) -> Path:
    return settings.repository or Home.from_environment().path / "repository"

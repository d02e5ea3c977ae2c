"""Images that lie on the caller's own machine, named as skopeo names them."""

import hashlib
import io
import json
import os
import re
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Self

from aenv_broker.errors import FileError, ImageNotFound, InvalidImage, InvalidRequest
from aenv_broker.schema import require_shallow
from aenv_tasks.fields import is_local

_NAME_ANNOTATIONS = ("io.containerd.image.name", "org.opencontainers.image.ref.name")
_DIGEST = re.compile(r"sha256:[0-9a-f]{64}|sha384:[0-9a-f]{96}|sha512:[0-9a-f]{128}")
_MAX_DOCUMENT = 4 << 20
_SAMPLE = 1 << 20

_Descriptor = dict[str, Any]


@dataclass(frozen=True)
class LocalImage:
    """`oci:DIR[:NAME]`, `oci-archive:FILE[:NAME]` or `docker-archive:FILE[:NAME]`."""

    form: str
    location: str

    @classmethod
    def parse(cls, text: str) -> Self | None:
        """None if the text is not a local form. It reads no file."""
        if not is_local(text):
            return None
        form, _, location = text.partition(":")
        if not location or location.startswith(":") or "\0" in location:
            raise InvalidRequest(f"{text!r} names no path: write {form}:PATH or {form}:PATH:NAME")
        return cls(form, location)

    def __str__(self) -> str:
        return f"{self.form}:{self.location}"

    @property
    def transport(self) -> str:
        """How a node should read `archive()`."""
        if self.form == "oci":
            return "oci-archive"
        name = self._path_and_name()[1]
        return f"{self.form}:{name}" if name else self.form

    def fingerprint(self) -> str:
        """Changes when the image does, and reads little of it."""
        path, name = self._path_and_name()
        with self._typed_errors():
            if self.form == "oci":
                digests = [descriptor["digest"] for descriptor in _Layout(path).choose(name)]
                return hashlib.sha256(repr(digests).encode()).hexdigest()
            with path.open("rb") as file:
                status = os.fstat(file.fileno())
                identity = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
                digest = hashlib.sha256(repr((self.form, name, identity)).encode())
                # Clocks tick coarsely, and an archive's manifest lies at one of its ends.
                for offset in (0, max(0, status.st_size - _SAMPLE)):
                    digest.update(os.pread(file.fileno(), _SAMPLE, offset))
                return digest.hexdigest()

    @contextmanager
    def archive(self) -> Iterator[IO[bytes]]:
        """A seekable file to upload. A compressed archive stays so: the node unpacks it."""
        path, name = self._path_and_name()
        with ExitStack() as undo:
            file: IO[bytes]
            with self._typed_errors():
                if self.form == "oci":
                    file = undo.enter_context(tempfile.TemporaryFile())
                    _Layout(path).pack(name, file)
                    file.seek(0)
                else:
                    file = undo.enter_context(path.open("rb"))
            yield file

    def _path_and_name(self) -> tuple[Path, str]:
        """Both may hold colons, so the path is the longest beginning that exists."""
        parts = self.location.split(":")
        for count in range(len(parts), 0, -1):
            path = os.path.expanduser(":".join(parts[:count]))  # noqa: PTH111 (it never raises)
            if os.path.lexists(path):
                break
        return Path(path), ":".join(parts[count:])

    @contextmanager
    def _typed_errors(self) -> Iterator[None]:
        try:
            yield
        except (ImageNotFound, InvalidImage) as error:
            raise type(error)(f"{self}: {error}") from None
        except FileNotFoundError as error:
            raise ImageNotFound(f"{self}: {error.filename} does not exist") from None
        except IsADirectoryError as error:
            problem = f"{error.filename} is a folder: an OCI layout is named oci:DIR"
            raise InvalidImage(f"{self}: {problem}") from None
        except OSError as error:
            raise FileError(f"{self}: {error}") from None
        except (AttributeError, KeyError, TypeError, RecursionError) as error:
            problem = f"its index or a manifest is malformed ({error!r})"
            raise InvalidImage(f"{self}: {problem}") from None


@dataclass(frozen=True)
class _Layout:
    """A folder in the OCI image layout."""

    folder: Path

    def choose(self, name: str) -> list[_Descriptor]:
        """The index's entries for one image: several if they are its platforms."""
        if self.folder.is_file():
            raise InvalidImage("it is a file: name it oci-archive:FILE or docker-archive:FILE")
        if not (index := self.folder / "index.json").is_file():
            raise ImageNotFound(f"there is no OCI layout there: {index} does not exist")
        entries: list[_Descriptor] = _read_document(index)["manifests"] or []
        listing = ", ".join(sorted({(_names(each) or [each["digest"]])[0] for each in entries}))
        chosen = [each for each in entries if not name or name in (each["digest"], *_names(each))]
        if not chosen:
            wanted = f"no image named {name!r}, only {listing}" if entries else "no image"
            raise ImageNotFound(f"the layout holds {wanted}")
        is_one_image = len({each["digest"] for each in chosen}) == 1 or (
            all(each.get("platform") for each in chosen)
            and len({tuple(_names(each)) for each in chosen}) == 1
        )
        if not is_one_image:
            raise InvalidImage(f"the layout holds several images, so add :NAME. It has {listing}")
        return chosen

    def pack(self, name: str, into: IO[bytes]) -> None:
        """Write an archive of a layout that holds this image alone."""
        chosen = self.choose(name)
        blobs: set[str] = set()
        for descriptor in chosen:
            self._collect(descriptor, blobs, required=len(chosen) == 1)
        # Without their names, which could make one image look like several.
        entries = [{**descriptor, "annotations": {}} for descriptor in chosen]
        documents = {
            "oci-layout": {"imageLayoutVersion": "1.0.0"},
            "index.json": {"schemaVersion": 2, "manifests": entries},
        }
        with tarfile.open(fileobj=into, mode="w") as tar:
            for member, document in documents.items():
                _append(tar, member, io.BytesIO(json.dumps(document).encode()))
            for member in sorted(blobs):
                with (self.folder / member).open("rb") as blob:
                    _append(tar, member, blob)

    def _collect(self, manifest: _Descriptor, blobs: set[str], *, required: bool) -> None:
        """Tools often leave out the other platforms of an index, so those may be missing."""
        member = self._add(manifest, blobs, required=required)
        if member is None:
            return
        document = _read_document(self.folder / member)
        if "manifests" in document:
            for platform in document["manifests"] or []:
                self._collect(platform, blobs, required=False)
        else:
            for blob in (document["config"], *(document.get("layers") or [])):
                self._add(blob, blobs, required=required)

    def _add(self, blob: _Descriptor, blobs: set[str], *, required: bool) -> str | None:
        """Its path in the layout, if it is there and was not among `blobs` yet."""
        digest = blob["digest"]
        if not _DIGEST.fullmatch(digest):
            raise InvalidImage(f"{digest[:100]!r} is not a digest")
        member = f"blobs/{digest.replace(':', '/')}"
        if member not in blobs and (self.folder / member).is_file():
            blobs.add(member)
            return member
        if required and member not in blobs:
            raise InvalidImage(f"the layout lacks {member}")
        return None


def _names(descriptor: _Descriptor) -> list[str]:
    annotations = descriptor.get("annotations") or {}
    return [annotations[key] for key in _NAME_ANNOTATIONS if annotations.get(key)]


def _read_document(path: Path) -> Any:
    if path.stat().st_size > _MAX_DOCUMENT:
        raise InvalidImage(f"{path.name} is too large to be a manifest")
    try:
        require_shallow(document := path.read_bytes())
        return json.loads(document)
    except ValueError as error:
        raise InvalidImage(f"{path.name} is not JSON that can be read: {error}") from None


def _append(tar: tarfile.TarFile, name: str, content: IO[bytes]) -> None:
    member = tarfile.TarInfo(name)
    member.size = content.seek(0, os.SEEK_END)
    content.seek(0)
    tar.addfile(member, content)

import io
import tarfile

import pytest


@pytest.fixture
def tar():
    """Makes an archive from {name: content}, or {name: the fields of its header}."""

    def make(files):
        packed = io.BytesIO()
        with tarfile.open(fileobj=packed, mode="w") as archive:
            for name, given in files.items():
                fields = dict(given) if isinstance(given, dict) else {"data": given}
                data, header = fields.pop("data", b""), tarfile.TarInfo(name)
                for field, value in {"size": len(data), **fields}.items():
                    setattr(header, field, value)
                archive.addfile(header, io.BytesIO(data))
        return packed.getvalue()

    return make

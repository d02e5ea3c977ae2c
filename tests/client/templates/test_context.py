"""What the client sends of a Dockerfile and its context."""

import codecs
import errno
import os
import tarfile

import pytest

from aenv_broker.errors import FileError, NotFound
from aenv_client.templates._context import packed_context, read_dockerfile

FILES = {"a.md", "README.md", "b.log", "src/a.md", "src/temp1", "src/x/b.log", "src/x/temp2", "#c"}


@pytest.fixture
def folder(tmp_path):
    for name in FILES:
        (path := tmp_path / "context" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(name)
    return tmp_path / "context"


def packed(folder):
    with (
        packed_context(folder, folder / "Dockerfile") as file,
        tarfile.open(fileobj=file, mode="r:") as archive,
    ):
        return {member.name: member for member in archive}


@pytest.mark.parametrize(
    ("rules", "left_out"),
    [
        ("", ""),
        (".\n/\n#c\n\n", ""),
        (" #c", "#c"),
        ("*.md", "a.md README.md"),
        ("**/*.md", "a.md README.md src/a.md"),
        ("**.log", "b.log src/x/b.log"),
        ("*/temp*", "src/temp1"),
        ("src/**/temp?", "src/temp1 src/x/temp2"),
        ("src/x/**", "src/x/b.log src/x/temp2"),
        (" /src/./y/../x/ ", "src/x/b.log src/x/temp2"),
        ("[a-b].*", "a.md b.log"),
        ("[^a-b]*.md", "README.md"),
        ("\\a.md\n\\*", "a.md"),
        ("*.md\n!README.md", "a.md"),
        ("!README.md\n*.md", "a.md README.md"),
        ("src\n! src/x/b.log", "src/a.md src/temp1 src/x/temp2"),
        ("src\n!**/*.log", "src/a.md src/temp1 src/x/temp2"),
        ("*\n!src\nsrc/x", "a.md README.md b.log #c src/x/b.log src/x/temp2"),
    ],
)
def test_the_ignore_file_means_what_it_does_to_docker(folder, rules, left_out):
    (folder / ".dockerignore").write_text(rules)
    assert FILES - set(packed(folder)) == set(left_out.split())


def test_an_ignored_folder_is_sent_only_for_what_is_rescued_from_it(folder):
    (folder / ".dockerignore").write_text("*\n!**/temp1")
    assert list(packed(folder)) == ["src", "src/temp1"]


def test_the_dockerfiles_own_ignore_file_replaces_the_contexts(folder):
    (folder / ".dockerignore").write_text("a.md")
    (folder / "Dockerfile.dockerignore").write_bytes("b.log\r\n#c\r\n".encode("utf-8-sig"))
    assert FILES - set(packed(folder)) == {"b.log"}


@pytest.mark.parametrize("pattern", ["[a", "!", "a\\", "[z-a]"])
def test_a_bad_pattern_is_named(folder, pattern):
    (folder / ".dockerignore").write_text(f"ok\n{pattern}")
    with pytest.raises(FileError, match="line 2: bad pattern"):
        packed(folder)


def test_a_damaged_ignore_file_is_refused(folder):
    (folder / ".dockerignore").write_bytes("a.md".encode("utf-16") + b"\xff")
    with pytest.raises(FileError, match="dockerignore is damaged utf-16"):
        packed(folder)


def test_links_and_modes_are_kept_and_pipes_are_not(folder):
    (folder / "link").symlink_to("src/")
    (folder / "twin").hardlink_to(folder / "a.md")
    (folder / "a.md").chmod(0o751)
    os.mkfifo(folder / "pipe")
    members = packed(folder)
    assert (members["link"].issym(), members["link"].linkname) == (True, "src/")
    assert (members["twin"].isreg(), members["twin"].mode, members["twin"].uid) == (True, 0o751, 0)
    assert not {"pipe", "link/a.md"} & set(members)


def test_local_trouble_is_typed(folder):
    with pytest.raises(NotFound, match="absent"):
        packed(folder / "absent")
    with pytest.raises(FileError, match="must be a folder"):
        packed(folder / "a.md")
    with pytest.raises(NotFound, match="Dockerfile"):
        read_dockerfile(folder / "Dockerfile")
    with pytest.raises(FileError, match="directory"):
        read_dockerfile(folder)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_dockerfile_is_read_however_it_was_saved(tmp_path, encoding, newline):
    text = "FROM base\nENV a=é\n"
    (tmp_path / "Dockerfile").write_bytes(text.replace("\n", newline).encode(encoding))
    assert read_dockerfile(tmp_path / "Dockerfile") == text


@pytest.mark.parametrize(
    ("raw", "cause"),
    [
        (b"# caf\xe9\nENV a=\xe9", "line 2: not UTF-8"),
        (b"FROM base\0", "NUL"),
        (codecs.BOM_UTF16_LE + b"F", "damaged"),
        ("FROM x\n".encode("utf-16") + b"\xff", "damaged utf-16"),
        ("FROM x\n# a".encode("utf-16") + b"\xff", "damaged utf-16"),
    ],
)
def test_an_undecodable_dockerfile_is_refused(tmp_path, raw, cause):
    (tmp_path / "Dockerfile").write_bytes(raw)
    with pytest.raises(FileError, match=cause):
        read_dockerfile(tmp_path / "Dockerfile")


def test_a_full_disk_stays_the_cause_of_a_failure_to_pack(tmp_path, monkeypatch):
    """The adapters tell this machine's full disk from an agent's fault by that cause."""

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    (tmp_path / "Dockerfile").write_text("FROM base")
    monkeypatch.setattr(tarfile.TarFile, "addfile", full)
    with pytest.raises(FileError) as failure, packed_context(tmp_path, tmp_path / "Dockerfile"):
        pass
    assert failure.value.__cause__.errno == errno.ENOSPC

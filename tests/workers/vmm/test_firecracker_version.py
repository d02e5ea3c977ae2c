import pytest

from aenv_broker.errors import SetupError
from aenv_workers.vmm.firecracker.release import RECOMMENDED, Version


@pytest.mark.parametrize(
    "text",
    [
        "Firecracker v1.12.1\n\n2026-01-01T10:00:00.5 [anonymous-instance:main] exiting",
        "a warning about Linux 6.1.0\nFirecracker v1.12.1-dirty\n",
        "Jailer v1.12.1\n",
        "v1.12.1",
        "1.12.1",
    ],
)
def test_parse(text):
    assert str(Version.parse(text)) == "1.12.1"


@pytest.mark.parametrize("text", ["", "Firecracker v1.12", "QEMU emulator version 7.2.0"])
def test_other_output_is_an_error(text):
    with pytest.raises(SetupError, match="no Firecracker version"):
        Version.parse(text)


def test_versions_are_ordered_by_number():
    assert Version.parse("1.9.0") < Version.parse("1.12.2") < Version.parse("1.12.10")


@pytest.mark.parametrize(
    ("version", "reason"),
    [
        ("0.25.2", "older than 1.12"),
        ("1.11.9", "older than 1.12"),
        ("1.12.0", "starve"),
        ("1.12.1", "packets"),
        ("1.14.0", "diff snapshots"),
        ("1.14.1", "diff snapshots"),
        ("1.16.0", "vsock"),
        ("1.16.1", "vsock"),
        ("2.0.0", "does not know"),
    ],
)
def test_a_refusal_gives_the_reason_and_the_remedy(version, reason):
    refusal = Version.parse(version).refusal()
    assert reason in refusal
    assert f"install {RECOMMENDED}" in refusal
    assert Version.parse(version).refusal(is_named=True) == (
        None if reason == "packets" else refusal
    )


@pytest.mark.parametrize("version", ["1.13.0", "1.14.2", "1.16.2", str(RECOMMENDED), "1.18.0"])
def test_sound_releases_are_accepted(version):
    assert Version.parse(version).refusal() is None


def test_only_a_supported_and_checked_release_has_no_caveat():
    assert RECOMMENDED.caveat() is None
    assert "security fixes" in Version(1, 16, 2).caveat()
    assert "not been checked" in Version(1, 18, 0).caveat()


def test_fields_follow_the_api():
    assert Version(1, 12, 1).load_fields() == {"enable_diff_snapshots": True}
    assert Version(1, 13, 0).load_fields() == {"track_dirty_pages": True}
    assert Version(1, 13, 9).balloon_fields() == {}
    assert Version(1, 14, 0).balloon_fields() == {"free_page_reporting": True}
    assert Version(1, 17, 0).create_fields() == {"sync_snapshot_files": False}

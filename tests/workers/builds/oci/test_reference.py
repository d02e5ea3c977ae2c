import pytest

from aenv_broker.errors import InvalidRequest
from aenv_workers.builds.oci.reference import Reference

DIGEST = "sha256:" + "ab" * 32


@pytest.mark.parametrize(
    ("text", "canonical"),
    [
        ("ubuntu", "docker.io/library/ubuntu:latest"),
        ("docker://ubuntu:22.04", "docker.io/library/ubuntu:22.04"),
        ("index.docker.io/ubuntu", "docker.io/library/ubuntu:latest"),
        ("team/a__b.c--d:V_1", "docker.io/team/a__b.c--d:V_1"),
        ("localhost:5000", "docker.io/library/localhost:5000"),
        ("localhost/a", "localhost/a:latest"),
        ("Registry.Example:5000/a/b/c", "registry.example:5000/a/b/c:latest"),
        ("[::1]:5000/a", "[::1]:5000/a:latest"),
        (f"a:1@{DIGEST}", f"docker.io/library/a@{DIGEST}"),
    ],
)
def test_references_are_normalised_as_in_docker(text, canonical):
    assert str(Reference.parse(text)) == canonical
    assert Reference.parse(canonical) == Reference.parse(text)


@pytest.mark.parametrize(
    "text",
    [
        *("", "Ubuntu", "Team/a", "a:", "a:-1", "a//b", "a b", "a\n", "-a", "a" * 300),
        *("a@sha256:abc", DIGEST, "ab" * 32, "r.example:99999/a", "r.example/"),
        *("https://r.example/a", "me:secret@r.example/a", "https://me:secret@r.example/a"),
    ],
)
def test_bad_references_are_refused_without_their_passwords(text):
    with pytest.raises(InvalidRequest, match="is not an image reference") as caught:
        Reference.parse(text)
    assert "secret" not in str(caught.value)

"""Layouts and archives on the caller's machine, packed by the client and read by a node."""

import asyncio
import json
import shutil
import subprocess
import tarfile
from dataclasses import replace

import pytest

from aenv_broker.errors import ImageNotFound, InvalidImage, InvalidRequest, WrongArchitecture
from aenv_client.templates._local_images import LocalImage
from aenv_workers.builds.oci.archive import Archive
from aenv_workers.builds.oci.pull import pull
from tests.rigs import oci
from tests.rigs.oci import FileWorkspace, Index, file, image, layer, symlink

ONE = image(layer(file("name", "one")), user="one")
TWO = image(layer(file("name", "two")), user="two")
FOREIGN = replace(TWO, architecture=oci.OTHER_ARCHITECTURE)


@pytest.fixture
def workspace(tmp_path):
    return FileWorkspace(tmp_path / "node: files")


@pytest.fixture
def get(workspace):
    def get(text):
        local, upload = LocalImage.parse(text), workspace.folder / "up:load ed"
        with local.archive() as archive, upload.open("wb") as uploaded:
            shutil.copyfileobj(archive, uploaded)
        return asyncio.run(pull(workspace, Archive(local.transport, upload, text)))

    return get


def blob_path(layout, digest):
    return layout / "blobs" / digest.replace(":", "/")


def test_only_local_forms_parse():
    assert [LocalImage.parse(text) for text in ("ubuntu:22.04", "oci", "docker://a")] == [None] * 3
    assert LocalImage.parse("docker-archive:/no/file:a:1").transport == "docker-archive:a:1"
    with pytest.raises(InvalidRequest, match="names no path"):
        LocalImage.parse("oci:")


def test_a_layout_uploads_only_the_chosen_image(get, tmp_path):
    layout = oci.write_layout(tmp_path / "12:30 build", {"a/one:1": ONE, "two": TWO})
    local = LocalImage.parse(f"oci:{layout}:a/one:1")
    with local.archive() as archive, tarfile.open(fileobj=archive) as tar:
        blobs = {name.removeprefix("blobs/").replace("/", ":") for name in tar.getnames()}
    assert blobs == {"oci-layout", "index.json", ONE.digest, *ONE.blobs}
    assert get(f"oci:{layout}:two").defaults.user == "two"
    with pytest.raises(InvalidImage, match=r"several images.*a/one:1, two"):
        get(f"oci:{layout}")
    with pytest.raises(ImageNotFound, match="no image named 'three', only a/one:1, two"):
        get(f"oci:{layout}:three")


def test_a_layout_may_lack_other_platforms(get, tmp_path):
    index = Index((FOREIGN, ONE))
    layout = oci.write_layout(tmp_path / "layout", index)
    blob_path(layout, FOREIGN.digest).unlink()
    assert get(f"oci:{layout}").defaults.user == "one"
    (layout / "index.json").write_bytes(index.manifest)
    assert get(f"oci:{layout}").defaults.user == "one"
    with pytest.raises(WrongArchitecture):
        get(f"oci:{oci.write_layout(layout, FOREIGN)}")


def test_a_fingerprint_follows_the_image(tmp_path):
    for form, write in (("oci", oci.write_layout), ("docker-archive", oci.write_docker_archive)):
        local = LocalImage.parse(f"{form}:{write(tmp_path / form, ONE)}")
        before = local.fingerprint()
        assert local.fingerprint() == before == bytes.fromhex(before).hex()
        write(tmp_path / form, TWO)
        assert local.fingerprint() != before


@pytest.mark.parametrize("compression", ["", "gzip", "zstd"])
def test_a_saved_image_may_be_compressed(get, tmp_path, compression):
    saved = oci.write_docker_archive(tmp_path / "saved", ONE, compression=compression)
    assert get(f"docker-archive:{saved}").defaults.user == "one"


def test_one_of_several_saved_images_is_chosen_by_tag_or_position(get, tmp_path):
    saved = oci.write_docker_archive(tmp_path / "saved", {"one:latest": ONE, "a/two:2": TWO})
    for name, user in (("one", "one"), ("docker.io/a/two:2", "two"), ("@1", "two")):
        assert get(f"docker-archive:{saved}:{name}").defaults.user == user
    with pytest.raises(InvalidImage, match=r"several images.*a/two:2, one:latest"):
        get(f"docker-archive:{saved}")
    with pytest.raises(ImageNotFound, match="no image named 'three'"):
        get(f"docker-archive:{saved}:three")


@pytest.mark.parametrize("form", ["docker-archive", "oci-archive"])
def test_skopeos_own_archives_give_the_same_image(get, tmp_path, form):
    layout = oci.write_layout(tmp_path / "layout", ONE)
    copy = ["skopeo", "--insecure-policy", "copy", f"oci:{layout}", f"{form}:{tmp_path}/tar:one:1"]
    subprocess.run(copy, check=True, capture_output=True, timeout=60)
    assert get(f"{form}:{tmp_path}/tar:one:1") == get(f"oci:{layout}")


def test_links_in_an_archive_lead_only_to_its_own_files(get, tmp_path):
    (on_the_node := tmp_path / "layer.tar").write_bytes(ONE.layers[0].tar)

    def get_with(*entries, named="a/layer.tar"):
        manifest = json.dumps([{"Config": "config", "Layers": [named]}])
        common = file("./manifest.json", manifest), file("config", ONE.config)
        (tmp_path / "tar").write_bytes(oci.tar_of(*common, *entries))
        return get(f"docker-archive:{tmp_path}/tar")

    for target in (str(on_the_node), f"{'../' * 20}{on_the_node}", "layer.tar"):
        with pytest.raises(InvalidImage, match=r"lacks the file 'a/layer\.tar'"):
            get_with(symlink("a/layer.tar", target))
    with pytest.raises(InvalidImage, match="lacks the file"):
        get_with(named=str(on_the_node))
    inside = symlink("a/layer.tar", "../real"), file("real", ONE.layers[0].tar)
    assert get_with(*inside).defaults.user == "one"


def test_damaged_layouts_are_refused(get, tmp_path):
    blob, config = ONE.layers[0].digest, oci.digest_of(ONE.config)
    escape = {"manifests": [{"digest": "sha256:../../../secret"}]}
    for name, content, problem in [
        ("index.json", "{", "index.json is not JSON"),
        ("index.json", "[]", "malformed"),
        ("index.json", json.dumps(escape), "is not a digest"),
        (blob, None, "the layout lacks blobs/sha256/"),
        (blob, "other", f"layer 1 of 1: its content does not match its digest {blob}"),
        (config, "{}", f"{config} does not match"),
    ]:
        layout = oci.write_layout(tmp_path / "layout", ONE)
        path = blob_path(layout, name) if ":" in name else layout / name
        path.unlink()
        if content:
            path.write_text(content)
        with pytest.raises(InvalidImage, match=f"^oci:{layout}: .*{problem}"):
            get(f"oci:{layout}")


@pytest.mark.parametrize(
    ("document", "change", "problem"),
    [
        ("config", {"rootfs": {"diff_ids": []}}, "has 1 layers, but its configuration has 0"),
        ("config", {"config": {"Env": "A=1"}}, "configuration is malformed: config.Env"),
        ("config", {"config": {"User": "a\0"}}, "NUL"),
        ("manifest", {"schemaVersion": 1}, "schema 1"),
        (
            "manifest",
            {"config": {"mediaType": "helm/chart", "digest": ONE.layers[0].digest, "size": 1}},
            "not a container image, but helm/chart",
        ),
    ],
)
def test_documents_that_describe_no_usable_image_are_refused(
    get, tmp_path, document, change, problem
):
    odd = replace(ONE)
    vars(odd)[document] = json.dumps(json.loads(getattr(ONE, document)) | change).encode()
    with pytest.raises(InvalidImage, match=problem):
        get(f"oci:{oci.write_layout(tmp_path / 'layout', odd)}")


def test_what_is_not_an_image_is_named(get, tmp_path):
    (tmp_path / "exported").write_bytes(ONE.layers[0].tar)
    (tmp_path / "text").write_text("hello")
    whole = oci.write_docker_archive(tmp_path / "cut", ONE, compression="gzip").read_bytes()
    (tmp_path / "cut").write_bytes(whole[:-20])
    for text, error, problem in [
        (f"oci:{tmp_path}/absent", ImageNotFound, "no OCI layout"),
        (f"docker-archive:{tmp_path}/absent", ImageNotFound, "does not exist"),
        (f"oci:{tmp_path}/text", InvalidImage, "it is a file"),
        (f"docker-archive:{tmp_path}", InvalidImage, "is a folder"),
        (f"docker-archive:{tmp_path}/text", InvalidImage, "not a sound tar archive"),
        (f"docker-archive:{tmp_path}/cut", InvalidImage, "compressed data is damaged"),
        (f"docker-archive:{tmp_path}/exported", InvalidImage, "not `docker export`"),
    ]:
        with pytest.raises(error, match=f"^{text}: .*{problem}"):
            get(text)
    with pytest.raises(InvalidRequest, match="not 'dir:/etc'"):
        Archive("dir:/etc", tmp_path / "text", "label")

from aenv_workers.images.oci.manifests import _DEFAULT_PATH
from aenv_workers.images.oci.pull import _convert, _empty_layer
from aenv_workers.storage.formats import CommandDefaults, Image
from aenv_workers.templates.workshop import Workshop, default_disk_bytes


async def empty_image(workshop: Workshop) -> Image:
    """What `FROM scratch` starts with."""
    filesystem = await _convert(workshop, [_empty_layer()])
    defaults = CommandDefaults(shell=(), env={"PATH": _DEFAULT_PATH}, user="root", cwd="/")
    return Image(
        filesystem=filesystem, defaults=defaults, disk_bytes=default_disk_bytes(filesystem)
    )

"""The node. Nothing here is public: run it with `aenv worker` or `aenv up`.

Each package imports only from those after it: worker, sandboxes, templates, builds, machine, vmm,
then guest, network, boot_files and gc side by side, then keeper, blockserver, store and system.
"""

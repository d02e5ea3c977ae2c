"""One layered format for disks and memory, staged on the node and kept in the repository."""

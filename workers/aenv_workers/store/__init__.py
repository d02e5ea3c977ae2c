"""One layered format for disks and memory, and the block server that exports it."""

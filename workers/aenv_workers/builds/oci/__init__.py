"""OCI and Docker images, turned into ext4 filesystems with one block layer for each of theirs."""

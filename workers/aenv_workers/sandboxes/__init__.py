"""The life of the sandboxes on one node."""

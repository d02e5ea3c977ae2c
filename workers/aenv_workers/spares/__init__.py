"""VMMs that are started ahead of need, so that a restore only has to load its snapshot."""

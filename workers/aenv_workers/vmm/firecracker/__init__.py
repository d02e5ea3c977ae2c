"""Firecracker under its jailer: the production driver."""

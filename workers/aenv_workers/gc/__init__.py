"""Measuring, verifying and garbage-collecting the repository while the fleet uses it."""

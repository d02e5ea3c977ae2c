"""Measuring, verifying, compacting and collecting the repository while the fleet uses it."""

"""Reaching image registries, by the node's settings and with its credentials."""

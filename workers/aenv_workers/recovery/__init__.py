"""Keeping the records true when workers, nodes, clients and Redis fail."""

"""Dockerfiles: parsed and planned on the node, then carried out step by step in microVMs."""

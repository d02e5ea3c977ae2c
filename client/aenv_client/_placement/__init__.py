"""Finding room for sandboxes, and waiting in line when there is none.

The choice of a node is one script in Redis, `aenv_broker/records/placement.py`. `reserve` calls it.
"""

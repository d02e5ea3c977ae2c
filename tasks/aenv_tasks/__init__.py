"""What a client and a node agree on: queued operations, data port calls and their Celery tasks."""

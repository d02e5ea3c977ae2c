"""The Celery process: its tasks and data port, its place in the fleet, and its recovery."""

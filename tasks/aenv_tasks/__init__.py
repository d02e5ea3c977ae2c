"""Each operation declared once, its Celery task, and the Node protocol that runs it."""

"""What every part of aenv shares: models, errors, settings, the Celery app and records."""

"""The runner: a Celery worker that is a client of the fleet, on behalf of clients that may be gone.

__main__      `aenv runner`, which serves the whole fleet
attached      `aenv rollout`, whose own runner serves its one batch
service       holds `messages` from Redis, and sees each through to its result
operations    carries out a signature of `Fleet.tasks`
batches       follows the batches as they begin and end
batch_run     carries out one batch's set-ups and episodes, with the `inputs` that they need
"""

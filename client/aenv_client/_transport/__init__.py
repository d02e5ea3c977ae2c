"""How a call reaches a node, and its result comes back.

`session` is what the handles call. A change of state is a task: `outbox` puts it on a node's queue,
and `dispatch` sees it through. Bulk bytes go through `data_link`. Both ask `routing` for another
node when theirs will not do. `notes` lets other processes find an operation, and `results` is the
Celery app that users see.
"""

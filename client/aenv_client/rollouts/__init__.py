"""Running many episodes, and grading them. `aenv_client` exports the public part.

`Fleet.map` goes through these, in this order. `episodes` has the types that a user sees.

map           draws the tasks, and keeps a bounded number of episodes under way
_setup        runs a task's set-up once, and snapshots it
_runner       takes one episode through its attempts: start, act, grade
grading/      decides the reward, in `grading/reward.py`

They get sandboxes from `_supply`, call the user's functions through `_callbacks`, and ask `_blame`
whose fault a failure was. Each keeps a `transcript`, and its result as JSON is in `records`.

For `aenv rollout`, `task_file` reads the `tasks`, `declared` says what they do, and `result_file`
keeps the results. A runner takes the place of `map`.
"""

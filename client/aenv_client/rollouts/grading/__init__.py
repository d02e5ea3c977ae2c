"""Grading an agent's work in a sandbox that the agent has never touched.

The reward is decided by `decide` in `reward.py`. A grade goes through these, in this order.

grader        what the user asks for, and the `Grade` that comes of it
submission    takes the agent's changes; `trees` and `runner_files` say which of them count
judge         orders a trial of the work and, if that leaves a doubt, one of the untouched set-up
trial         one run of the command; `pythons` puts `monitor/` in the guest, to record the tests
evidence      reads that record; `hidden_tests` reads the tests' source
reward        which tests count, and what they earn; `diagnosis` says if the grader is broken
"""

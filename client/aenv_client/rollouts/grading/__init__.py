"""Grading an agent's work in a sandbox that the agent has never touched.

judge         runs the command on the work and, if that leaves a doubt, on the untouched set-up
verdict       which tests count and what they earn;  diagnosis: whether the grader is broken
trial         one run of the command, and its evidence
submission    the agent's changes;  runner_files: those that do not count
monitor/      runs inside the guest's Python, and records what the tests did
"""

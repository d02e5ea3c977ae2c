"""The server that E2B's code interpreter SDKs talk to.

It runs in guests, as `aenv_interpreter`, on Debian's Python. So it imports nothing else of aenv's.
"""

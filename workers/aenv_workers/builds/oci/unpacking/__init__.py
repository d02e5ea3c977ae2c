"""All that parses an image's archives. It runs in a process of its own, with limits.

No name from an archive is ever given to the host's kernel. A process starts for every step, so
these modules import neither pydantic nor numpy.
"""

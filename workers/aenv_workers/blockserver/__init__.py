"""The process that serves guests' disks and memory, and the worker's client of it.

A read goes from `fuse` or `ublk` to a `volume`, through a `disk`'s writable top and a `chain`'s
index, to one of its `layers`. That is in staging, in the `cache`, or else `fetching` gets it.
"""

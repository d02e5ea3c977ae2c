"""The process that serves guests' disks and memory, and the worker's client of it.

The C code in workers/native answers each read that the node has the data for. It goes through a
`disk`'s writable top and a `chain`'s index to one of its `layers`. For any other read, `fuse` or
`ublk` asks the `volume`, which parks it until `fetching` has got the data. Guests' memory is not
read here at all if the node has it: `memory` tells the worker which files to map.
"""

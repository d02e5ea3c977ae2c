"""Reading overlaybd's layers in place. docs/overlaybd.md describes them.

A `blobs.Blob` undoes the tar and the ZFile around an LSMT file, whose `index` says which sectors of
a disk it holds. A `layer.RemoteLayer` presents those as the chunks of an ordinary layer. Whatever
is wrong with their bytes is an `InvalidImage`.
"""

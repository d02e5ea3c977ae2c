"""QEMU: the driver for hosts where Firecracker cannot run, emulating the CPU if need be."""

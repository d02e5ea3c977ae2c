"""Disks exported as block devices. `disks` is the way in."""

"""One small protocol for virtual machine monitors, and its two drivers."""

"""What guests boot from: the kernel, the initramfs with envd, and the base image."""

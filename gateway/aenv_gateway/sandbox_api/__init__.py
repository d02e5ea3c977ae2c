"""E2B's sandbox API: a sandbox's commands and files. The gateway serves it, not the guest."""

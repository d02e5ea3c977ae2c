"""`aenv bench`: a private stack, timed beside the bare VMM."""

"""What a connection may take, in either version of HTTP."""

MAX_HEAD_BYTES = 128 << 10
HEAD_SECONDS = 60
KEEP_ALIVE_SECONDS = 620  # longer than the SDKs and most load balancers keep an idle connection

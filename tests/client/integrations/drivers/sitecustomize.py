"""Every Python that starts with this folder on its path notes the hosts that it turns to."""

import os
import sys


def note(event, arguments):
    if event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    elif event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    with open(os.environ["HOSTS_LOG"], "a") as log:  # noqa: PTH123
        print(host, file=log)


sys.addaudithook(note)

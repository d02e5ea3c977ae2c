"""What the node needs of its host: Linux calls, processes, files, sockets and background tasks."""

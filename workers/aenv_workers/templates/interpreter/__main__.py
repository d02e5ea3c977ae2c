import argparse
import signal
from pathlib import Path

from .contexts import Contexts
from .server import Server

parser = argparse.ArgumentParser()
parser.add_argument("port", type=int)
parser.add_argument("home", type=Path, help="where code runs, unless its context has a folder")
parser.add_argument("variables", type=Path, help="the file in which the gateway puts the sandbox's")
options = parser.parse_args()

signal.signal(signal.SIGINT, signal.default_int_handler)  # if ignored here, it would be in kernels
options.variables.touch(0o600)
server = Server(options.port, Contexts(options.home, options.variables))
print(f"listening on port {server.server_port}", flush=True)
server.serve_forever()

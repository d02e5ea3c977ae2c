"""A clean Debian with the checkout in it, as a new user's host would be. It needs root.

    host = Container(tmp_path / "host", "trixie", user="someone")
    host.output("scripts/dev.sh")

Its files last from one command to the next, and its processes and mounts do not. It shares this
host's network, to reach the mirrors, so its nodes give their guests none.
"""

import os
import shutil
import subprocess
from pathlib import Path

from tests.rigs import debian, mirrors
from tests.rigs.paths import CHECKOUT

_TIMEOUT = 3 * 3600

# No process in a chroot may make a user namespace, hence pivot_root.
_ENTER = r"""
mount --bind "$1" "$1" && cd "$1" && shift
mount -t proc proc proc
mount --rbind /sys sys
mount -t tmpfs -o mode=755 tmpfs dev
mkdir dev/net dev/pts dev/shm
mount -t devpts -o newinstance,ptmxmode=666 devpts dev/pts
mount -t tmpfs tmpfs dev/shm
ln -s pts/ptmx dev/ptmx
cp -a /dev/fd /dev/std* /dev/null /dev/zero /dev/full /dev/*random /dev/tty /dev/fuse /dev/loop* dev
cp -a /dev/net/tun dev/net
chmod 666 dev/fuse
pivot_root . mnt
umount --lazy /mnt
cd /src
"$@"
exit # so that the shell stays, and reaps orphans
"""
_FOR_USERS = "PATH=/usr/local/bin:/usr/bin:/bin"


def copy_checkout(folder):
    """With its history, and with the changes that are not yet committed."""
    subprocess.run(["git", "clone", "--quiet", "--no-checkout", CHECKOUT, folder], check=True)
    subprocess.run(["git", "reset", "--quiet"], cwd=folder, check=True)
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=CHECKOUT, text=True).split("\0"):
        if (CHECKOUT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(CHECKOUT / name, folder / name)
    return folder


class Container:
    def __init__(self, folder, release, user="root"):
        self.folder, self.user = folder, user
        folder.mkdir()
        for layer in *debian.stock(release=release).layers, mirrors.settings_layer():
            subprocess.run(
                ["tar", "-x", "--numeric-owner"], input=layer.tar, cwd=folder, check=True
            )
        for name in "etc/hosts", "etc/resolv.conf":
            shutil.copy(Path("/", name), folder / name)
        (folder / "etc/mtab").symlink_to("/proc/mounts")  # as Docker adds
        copy_checkout(folder / "src")
        if user != "root":
            self.output(f"useradd --create-home {user} && chown -R {user}: /src", user="root")

    def run(self, script, user=None):
        """In the checkout, whatever comes of it. Its errors are in `stdout` too."""
        user = user or self.user
        trust = "SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS"
        variables = [
            debian.PATH if user == "root" else _FOR_USERS,
            "HOME=/root" if user == "root" else f"HOME=/home/{user}",
            *("LANG=C.UTF-8", "AENV_NETWORK_ENABLED=false"),
            *(f"{name}={mirrors.CA_BUNDLE}" for name in trust),
            *(f"{k}={v}" for k, v in os.environ.items() if k.lower().endswith("_proxy")),
        ]
        command = [
            *("unshare", "--mount", "--pid", "--ipc", "--uts", "--fork", "--kill-child"),
            *("bash", "-ec", _ENTER, "bash", self.folder),
            *("setpriv", "--reuid", user, "--regid", user, "--init-groups"),
            *("env", "-i", *variables, "bash", "-ec", script),
        ]
        return subprocess.run(
            command,
            env={"PATH": debian.PATH.removeprefix("PATH=")},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=_TIMEOUT,
        )

    def output(self, script, user=None):
        done = self.run(script, user)
        assert done.returncode == 0, done.stdout
        return done.stdout

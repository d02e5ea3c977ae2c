"""Where aenv may differ from Docker, by the names that probe.c prints."""

from fnmatch import fnmatchcase

# A container inherits these. Whatever host the tests run on, they are held to what Docker's
# systemd unit gives on Debian or Ubuntu with 16 GiB.
ORDINARY_HOST = {
    "limit address space": "unlimited unlimited",
    "limit cpu time": "unlimited unlimited",
    "limit data size": "unlimited unlimited",
    "limit file size": "unlimited unlimited",
    "limit locked memory": "8388608 8388608",
    "limit msgqueue size": "819200 819200",
    "limit open files": "1048576 1048576",
    "limit pending signals": "65536 65536",
    "limit processes": "unlimited unlimited",
    "limit stack size": "8388608 unlimited",
    "sysctl fs/aio-max-nr": "65536",
    "sysctl fs/file-max": "9223372036854775807",
    "sysctl fs/inotify/max_user_instances": "128",
    "sysctl fs/inotify/max_user_watches": "131072",
    "sysctl fs/pipe-max-size": "1048576",
    "sysctl fs/protected_hardlinks": "1",
    "sysctl fs/protected_symlinks": "1",
    "sysctl kernel/pid_max": "4194304",
    "sysctl kernel/randomize_va_space": "2",
    "sysctl kernel/threads-max": "131072",
    "sysctl net/core/somaxconn": "4096",
    "sysctl net/ipv4/ip_local_port_range": "32768 60999",
    "sysctl vm/max_map_count": "1048576",
    # And these differ on purpose.
    "limit core file size": "unlimited unlimited",
    "sysctl fs/protected_fifos": "1",
    "sysctl fs/protected_regular": "2",
    "sysctl vm/overcommit_memory": "0",
    "kernel huge pages": "always [madvise] never",
}

# Each heading is a row of docs/docker.md. Conditions may come before a pattern: the place in which
# it holds, one in which it does not (!), or "extra" for what Docker lacks altogether.
ALLOWED = {
    # Docker must run inside a guest, and the microVM is the boundary. A service keeps Docker's.
    "Privileges": (
        *("!service:process Cap[EPB]*", "!service:mount /sys"),
        *("!service:can raise its priority", "!service:can make a mount namespace"),
    ),
    # There is no host kernel to protect.
    "System calls": ("process Seccomp", "can make a user namespace"),
    # For the same reasons. Which files a runtime hides also depends on the kernel.
    "`/proc` and `/sys`": (
        *("mount /proc/*", "filesystem /proc/*"),
        *("mount /sys/[df]*/*", "filesystem /sys/[df]*/*", "* /sys/firmware"),
        *("mount /sys/fs/cgroup", "filesystem /sys/fs/cgroup"),
    ),
    # The guest's own, which Docker and loop mounts need. crun gives a service its /dev/null.
    "`/dev`": (
        *("!service:extra:file /dev/*", "!service:file /dev/ptmx", "!service:filesystem /dev"),
        *("file /dev/core", "service:file /dev/null"),
    ),
    # A disk of blocks is what can be forked and loaded on demand.
    "Filesystems": (
        *("filesystem /", "filesystem /etc/*", "mount /etc/*"),
        *("filesystem /volume/*", "mount /volume/*", "service:file /volume"),
        *("!service:system /lib/modules", "extra:file /lib/modules*"),
    ),
    # Programs that fail in 64 MiB work, and none that works there fails.
    "`/dev/shm`": ("!service:system /dev/shm MiB",),
    # The kernel's own rule would refuse whatever exceeds the guest, and Docker's host does not.
    "Huge allocations": ("can map 16 TiB", "sysctl vm/overcommit_memory"),
    # One touched byte would be 2 MiB of a fork's change. Only speed depends on it.
    "Huge pages": ("kernel huge pages",),
    # Hosts disagree: Ubuntu's leaves no file in the container. Nor does `docker exec -u root` in
    # another user's container.
    "Core dumps": ("limit core file size", "service:process dumpable"),
    # Hosts disagree, and with them on, root's commands could not write a user's files in /tmp.
    "Sticky folders": ("sysctl fs/protected_fifos", "sysctl fs/protected_regular"),
    # A guest has its own.
    "Kernel": ("system kernel", "sysctl kernel/ns_last_pid"),
    # Running programs remember the names from before a fork. Docker has had ::1 since version 26.
    "Network": (
        *("extra:hosts sandbox v4", "extra:hosts sb-* v4", "content /etc/resolv.conf"),
        *("can listen on IPv6 loopback", "sysctl net/ipv6/*"),
    ),
    # Were it the leader, its exit would kill what still filters its output.
    "Terminals": ("terminal:process leads its session",),
    # A step runs as any command does. BuildKit gives it less than `docker run` would, and how much
    # less depends on its version.
    "Build steps": tuple(
        f"build:{pattern}"
        for pattern in (
            *("can listen on port 80", "can ping", "can write /etc/hosts", "sysctl net/ipv4/*"),
            *("env HOSTNAME", "* /etc/hostname", "extra:hosts ip6-*", "stream 0"),
            *("process Groups", "process is the first", "cgroup memory limit"),
        )
    ),
    # Only when emulated: code at a new address has to be translated again.
    "Address randomization": ("sysctl kernel/randomize_va_space",),
}


def unexplained(docker, aenv, host, place):
    """By name: what Docker shows, and what aenv does."""
    inherited = {name for name in docker | aenv if name in host and docker.get(name) == host[name]}
    lacking = {name for name in docker.keys() ^ aenv.keys() if name.startswith("sysctl ")}
    names = (docker.keys() | aenv.keys()) - inherited - lacking | ORDINARY_HOST.keys()
    expected = docker | ORDINARY_HOST
    return {
        name: (expected.get(name), aenv.get(name))
        for name in sorted(names)
        if expected.get(name) != aenv.get(name) and not _is_allowed(name, place, name in docker)
    }


def _is_allowed(name, place, is_in_docker):
    truths = {place, *(() if is_in_docker else ["extra"])}
    rules = (rule.split(":") for rules in ALLOWED.values() for rule in rules)
    return any(
        fnmatchcase(name, pattern)
        and all((each.lstrip("!") in truths) != each.startswith("!") for each in conditions)
        for *conditions, pattern in rules
    )

#!/bin/busybox sh
# The lab's first process: put a writable layer over the host's files, then start the agent there.
set -eu
/bin/busybox --install -s /bin

for module in /modules/*; do
    insmod "$module"
done

mkdir /host /changes /new
mount -t virtiofs -o ro host /host
mount -t tmpfs -o mode=755 changes /changes
mkdir /changes/upper /changes/work
mount -t overlay -o lowerdir=/host,upperdir=/changes/upper,workdir=/changes/work root /new

mount -t proc proc /new/proc
mount -t sysfs sys /new/sys
mount -t devtmpfs dev /new/dev
mkdir -p /new/dev/pts /new/dev/shm /new/lab
mount -t devpts -o ptmxmode=666 pts /new/dev/pts
mount -t tmpfs shm /new/dev/shm
mount -t tmpfs -o mode=755 run /new/run
mount -t tmpfs -o mode=755,size=90%,huge=never lab /new/lab
mount -t cgroup2 -o favordynmods cgroup /new/sys/fs/cgroup
echo '+cpu +memory +pids' > /new/sys/fs/cgroup/cgroup.subtree_control

# What udev would do.
chmod 666 /new/dev/fuse /new/dev/kvm
ln -s /proc/self/fd /new/dev/fd
ln -s fd/0 /new/dev/stdin
ln -s fd/1 /new/dev/stdout
ln -s fd/2 /new/dev/stderr

ip link set lo up
ip address add 10.0.2.15/24 dev eth0
ip link set eth0 up
hostname lab
rm -f /new/etc/hosts /new/etc/resolv.conf
echo '127.0.0.1 localhost lab' > /new/etc/hosts
ulimit -n 1048576

# The shell stays as PID 1, to reap the daemons that scripts leave.
cp -r /inside /new/run/inside
exec switch_root /new /bin/sh -c '"$0" -S /run/inside/agent.py; exit' "$(cat /python)"

#include "container.h"

#include <fcntl.h>
#include <sched.h>
#include <stdio.h>
#include <sys/mount.h>
#include <sys/reboot.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/sysinfo.h>
#include <sys/wait.h>
#include <unistd.h>

#include "system.h"

#define SANDBOX "sandbox"

static const char *const SYSCTLS[][2] = {
    /* Docker sets these. */
    {"net/ipv4/ip_unprivileged_port_start", "0"},
    {"net/ipv4/ping_group_range", "0 2147483647"},
    /* A container may map more than its limit, so long as it does not touch it. */
    {"vm/overcommit_memory", "1"},
    /* A host's systemd sets these. */
    {"fs/file-max", "9223372036854775807"},
    {"kernel/pid_max", "4194304"},
    {"vm/max_map_count", "1048576"},
    /* The kernel derives these from its memory, and a host has far more. They are for 16 GiB. */
    {"fs/epoll/max_user_watches", "3600000"},
    {"fs/inotify/max_user_watches", "131072"},
    {"kernel/threads-max", "131072"},
    {"net/ipv4/tcp_max_orphans", "65536"},
    {"net/ipv4/tcp_max_syn_backlog", "1024"},
    {"net/ipv4/tcp_max_tw_buckets", "65536"},
    {"net/ipv4/tcp_mem", "190000 253000 380000"},
    {"net/ipv4/tcp_rmem", "4096 131072 6291456"},
    {"net/ipv4/tcp_wmem", "4096 16384 4194304"},
    {"net/ipv4/udp_mem", "380000 506000 760000"},
};

static void set_limit(int kind, rlim_t most) {
    if (setrlimit(kind, &(struct rlimit){most, most})) die("setrlimit");
}

void apply_settings(void) {
    for (size_t i = 0; i < COUNT(SYSCTLS); i++) {
        char path[64];
        snprintf(path, sizeof path, "/proc/sys/%s", SYSCTLS[i][0]);
        write_text(AT_FDCWD, path, SYSCTLS[i][1]);
    }
    set_limit(RLIMIT_NOFILE, 1 << 20);
    set_limit(RLIMIT_NPROC, RLIM_INFINITY);
    set_limit(RLIMIT_SIGPENDING, 1 << 16);
}

/* Or `pgrep worker` would find a kworker. */
void hide_kernel_threads(void) {
    pid_t child = unshare(CLONE_NEWPID) ? -1 : fork();
    if (child < 0) die("fork");
    if (!child) return;
    int status = 0;
    while (wait(&status) != child) {}
    /* That is how the kernel reports a call to reboot() in the namespace. */
    if (WIFSIGNALED(status) && WTERMSIG(status) == SIGHUP) reboot(RB_AUTOBOOT);
    if (WIFSIGNALED(status) && WTERMSIG(status) == SIGINT) reboot(RB_POWER_OFF);
    _exit(1);
}

/* envd itself stays outside, where no limit that a command sets can reach it. */
void hide_root_cgroup(void) {
    struct sysinfo guest;
    char memory[24];
    sysinfo(&guest);
    snprintf(memory, sizeof memory, "%llu", 1ull * guest.totalram * guest.mem_unit);

    int root = open(CGROUP_ROOT, O_PATH | O_CLOEXEC);
    if (!write_text(root, "cgroup.subtree_control", "+cpu +cpuset +io +memory +pids") ||
        mkdirat(root, SANDBOX, 0755) || !write_text(root, SANDBOX "/memory.max", memory) ||
        !write_text(root, SANDBOX "/cgroup.procs", "0") || unshare(CLONE_NEWCGROUP) ||
        !write_text(root, "cgroup.procs", "0") ||
        /* Each command gets a fair share of the CPU, and its own count of OOM kills. */
        !write_text(root, SANDBOX "/cgroup.subtree_control", "+cpu +memory") || close(root) ||
        umount(CGROUP_ROOT) || mount("cgroup", CGROUP_ROOT, "cgroup2", 0, NULL))
        die("cgroup");
}

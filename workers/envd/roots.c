#include "roots.h"

#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "protocol.h"
#include "system.h"

struct service service;
int system_root, cgroups;

static int system_mounts, home_mounts, home_network, home_pids;

static int open_own_namespace(const char *kind) {
    char path[32];
    snprintf(path, sizeof path, "proc/self/ns/%s", kind);
    return openat(system_root, path, O_RDONLY | O_CLOEXEC);
}

void adopt_root(const char *folder) {
    system_root = open("/", O_PATH | O_CLOEXEC);
    cgroups = open(CGROUP_ROOT, O_PATH | O_CLOEXEC);
    system_mounts = open_own_namespace("mnt");
    if (unshare(CLONE_NEWNS) || chdir(folder) || syscall(SYS_pivot_root, ".", ".") ||
        umount2(".", MNT_DETACH) || chdir("/"))
        die("switch root");
    home_mounts = open_own_namespace("mnt");
    home_network = open_own_namespace("net");
    home_pids = open_own_namespace("pid");
}

static void read_about(pid_t pid, const char *name, char *text, size_t size) {
    char path[64];
    snprintf(path, sizeof path, "proc/%d/%s", pid, name);
    *text = '\0';
    read_text(system_root, path, text, size);
}

/* The runtime writes a pid at each start. Its cgroup shows that the pid is still the service's. */
static bool find_service(const char *name, struct service *found) {
    char path[MAX_SERVICE_NAME + 16], text[4096];
    snprintf(path, sizeof path, "run/%s/pid", name);
    found->pid = read_counter(system_root, path, "");
    read_about(found->pid, "cgroup", text, sizeof text);
    snprintf(path, sizeof path, "0::/%s/", name);
    if (!strstr(text, path)) return false;

    read_about(found->pid, "status", text, sizeof text);
    const char *bounds = strstr(text, "\nCapBnd:");
    if (!bounds) return false;
    found->capabilities = strtoull(bounds + strlen("\nCapBnd:"), NULL, 16);
    found->no_new_privileges = strstr(text, "\nNoNewPrivs:\t1");
    return (found->pidfd = syscall(SYS_pidfd_open, found->pid, 0)) >= 0;
}

int enter_service(const char *name) {
    if (!*name) return 0;
    if (strlen(name) > MAX_SERVICE_NAME) return EPROTO;
    struct service found = {0};
    if (!strcmp(name, SYSTEM)) {
        if (setns(system_mounts, CLONE_NEWNS)) return errno;
    } else if (!find_service(name, &found)) {
        return ERROR_SERVICE_EXITED;
    } else if (setns(found.pidfd, CLONE_NEWNS | CLONE_NEWNET)) {
        close(found.pidfd);
        return ERROR_SERVICE_EXITED;
    }
    strcpy(found.name, name);
    service = found;
    return 0;
}

void leave_service(void) {
    if (!*service.name) return;
    if (service.pid) close(service.pidfd);
    if (setns(home_mounts, CLONE_NEWNS) || setns(home_network, CLONE_NEWNET)) die("setns");
    service = (struct service){0};
}

int visit_system(void) {
    int origin = open_own_namespace("mnt");
    if (origin < 0 || setns(system_mounts, CLONE_NEWNS)) die("setns");
    return origin;
}

void end_visit(int origin) {
    int error = errno;
    if (setns(origin, CLONE_NEWNS)) die("setns");
    close(origin);
    errno = error;
}

bool fork_into_service(bool inside) {
    return !service.pid || !setns(inside ? service.pidfd : home_pids, CLONE_NEWPID);
}

bool join_service(void) {
    if (!service.pid) return true;
    if (setns(service.pidfd, CLONE_NEWUTS | CLONE_NEWIPC | CLONE_NEWCGROUP)) return false;
    struct rlimit limit;
    for (int kind = 0; kind < RLIM_NLIMITS; kind++)
        if (!prlimit(1, kind, NULL, &limit)) setrlimit(kind, &limit);
    for (int each = 0; prctl(PR_CAPBSET_READ, each) >= 0; each++)
        if (!(service.capabilities >> each & 1) && prctl(PR_CAPBSET_DROP, each)) return false;
    return !service.no_new_privileges || !prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
}

#include "boot.h"

#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>
#include <sys/utsname.h>
#include <unistd.h>

#include "container.h"
#include "drives.h"
#include "hosts.h"
#include "network.h"
#include "protocol.h"
#include "roots.h"
#include "system.h"

#define LOOP_MAJOR 7
#define LOOP_DEVICES 8
#define NO_CODE (MS_NODEV | MS_NOEXEC)

static void mount_at(const char *target, const char *type, long flags, const char *options) {
    unlink(target); /* an image may have a file or a link there */
    mkdir(target, 0755);
    if (mount(type, target, type, MS_NOSUID | flags, options)) die(target);
}

/* Their names give the order. Each is deleted, since the initramfs is the guest's memory. */
static void load_modules(void) {
    glob_t modules;
    if (glob("/modules/*.ko", 0, NULL, &modules)) return;
    for (size_t i = 0; i < modules.gl_pathc; i++) {
        const char *path = modules.gl_pathv[i];
        int fd = open(path, O_RDONLY | O_CLOEXEC);
        if (syscall(SYS_finit_module, fd, "", 0) && errno != EEXIST) die(path);
        close(fd);
        unlink(path);
    }
    globfree(&modules);
}

static void mount_kernel_filesystems(void) {
    mount_at("/dev", "devtmpfs", MS_STRICTATIME, NULL);
    mount_at("/dev/pts", "devpts", MS_NOEXEC, "gid=5,mode=620,ptmxmode=666");
    mount_at("/dev/mqueue", "mqueue", NO_CODE, NULL);
    mount_at("/dev/shm", "tmpfs", NO_CODE, "mode=1777");
    mount_at("/proc", "proc", NO_CODE, NULL);
    mount_at("/sys", "sysfs", NO_CODE, NULL);
    mount_at(CGROUP_ROOT, "cgroup2", NO_CODE, NULL);
}

/* The kernel's threads share our root so far, so they run this one's modprobe from now on. */
static void enter_system_drive(uint64_t root_bytes) {
    mount_at("/dev", "devtmpfs", 0, NULL);
    for (int tries = 0; access(DISK, F_OK) && tries < 3000; tries++) usleep(10000);
    mkdir("/system", 0755);
    if ((errno = add_partition(ROOT_DRIVE, 0, root_bytes)) ||
        (errno = add_partition(SYSTEM_DRIVE, root_bytes, SYSTEM_DRIVE_BYTES)) ||
        mount(DISK "2", "/system", "ext4", MS_RDONLY, NULL))
        die(DISK);
    if (chdir("/system") || mount(".", "/", NULL, MS_MOVE, NULL) || chroot(".") || chdir("/"))
        die("switch root");
}

static void add_device(char *path, mode_t type, unsigned major, unsigned minor) {
    char *name = strrchr(path, '/');
    *name = '\0';
    mkdir(path, 0755);
    *name = '/';
    mknod(path, type | 0600, makedev(major, minor));
}

/* Opening one of these is what loads its module. */
static void add_devices_of_modules(void) {
    struct utsname kernel;
    uname(&kernel);
    char path[128], line[128], name[64], type;
    snprintf(path, sizeof path, "/lib/modules/%s/modules.devname", kernel.release);
    FILE *list = fopen(path, "re");
    if (!list) die(path);
    for (unsigned major, minor; fgets(line, sizeof line, list);) {
        if (sscanf(line, "%*s %63s %c%u:%u", name, &type, &major, &minor) != 4) continue;
        snprintf(path, sizeof path, "/dev/%s", name);
        add_device(path, type == 'b' ? S_IFBLK : S_IFCHR, major, minor);
    }
    fclose(list);
    for (unsigned minor = 0; minor < LOOP_DEVICES; minor++) {
        snprintf(path, sizeof path, "/dev/loop%u", minor);
        add_device(path, S_IFBLK, LOOP_MAJOR, minor);
    }
    chmod("/dev/fuse", 0666);
    chmod("/dev/net/tun", 0666);
}

static void add_links(void) {
    if (symlink("/proc/self/fd", "/dev/fd") || symlink("/proc/self/fd/0", "/dev/stdin") ||
        symlink("/proc/self/fd/1", "/dev/stdout") || symlink("/proc/self/fd/2", "/dev/stderr") ||
        symlink("/proc/kcore", "/dev/core"))
        die("/dev/fd");
    char system[32]; /* through which the image's own modprobe finds the modules */
    snprintf(system, sizeof system, "/proc/1/fd/%d", system_root);
    if (symlink(system, "/dev/.system")) die(system);
}

void boot(uint64_t root_bytes) {
    umask(022);
    load_modules();
    enter_system_drive(root_bytes);
    hide_kernel_threads();
    mount_kernel_filesystems();
    mount_at("/run", "tmpfs", 0, "mode=755");
    add_devices_of_modules();
    hide_root_cgroup();
    apply_settings();

    if ((errno = mount_drive(ROOT_DRIVE, root_bytes, false))) die("mount the filesystem");
    adopt_root(DRIVES "/1");
    mount_kernel_filesystems();
    add_links();
    mount_host_files(configure_network());
    /* Timeouts must fire however busy or full the guest is. */
    setpriority(PRIO_PROCESS, 0, -20);
    if (!write_text(system_root, OWN_OOM_SCORE, "-1000")) die(OWN_OOM_SCORE);
    /* A child that is born in a service holds our descriptors until it runs its program. */
    prctl(PR_SET_DUMPABLE, false);
}

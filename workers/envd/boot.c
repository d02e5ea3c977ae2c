#include "boot.h"

#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <sys/ioctl.h>
#include <sys/mount.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "network.h"
#include "system.h"

#define ROOT_DISK "/dev/vda"
#define BLOCK_BYTES 4096
#define EXT4_IOC_RESIZE_FS _IOW('f', 16, uint64_t)

static void mount_at(const char *target, const char *type, const char *options) {
    unlink(target); /* an image may have a file or a link there */
    mkdir(target, 0755);
    if (mount(type, target, type, MS_NOSUID, options)) die(target);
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

/* A filesystem is stored no larger than it needs to be, and grows here to the disk's size. */
static void fill_disk(void) {
    uint64_t bytes;
    int disk = open(ROOT_DISK, O_RDONLY | O_CLOEXEC), root = open("/disk", O_RDONLY | O_CLOEXEC);
    if (ioctl(disk, BLKGETSIZE64, &bytes) ||
        ioctl(root, EXT4_IOC_RESIZE_FS, &(uint64_t){bytes / BLOCK_BYTES}))
        die("grow the filesystem");
    close(disk);
    close(root);
    /* Unwritten blocks read as zeros. Had this been set, growing would have written them. */
    if (mount(NULL, "/disk", NULL, MS_REMOUNT | MS_NOATIME, "noinit_itable")) die(ROOT_DISK);
}

static void enter_root_disk(void) {
    mount_at("/dev", "devtmpfs", NULL);
    for (int tries = 0; access(ROOT_DISK, F_OK) && tries < 3000; tries++) usleep(10000);
    mkdir("/disk", 0755);
    if (mount(ROOT_DISK, "/disk", "ext4", MS_NOATIME, NULL)) die(ROOT_DISK);
    fill_disk();
    if (chdir("/disk") || mount(".", "/", NULL, MS_MOVE, NULL) || chroot(".") || chdir("/"))
        die("switch root");
}

static void mount_kernel_filesystems(void) {
    mount_at("/dev", "devtmpfs", NULL);
    mount_at("/dev/pts", "devpts", "gid=5,mode=620,ptmxmode=666");
    mount_at("/dev/shm", "tmpfs", "mode=1777");
    mount_at("/proc", "proc", NULL);
    mount_at("/sys", "sysfs", NULL);
    mount_at(CGROUP_ROOT, "cgroup2", NULL);
    /* The memory controller is what counts OOM kills for each command. */
    if (!write_text(AT_FDCWD, CGROUP_ROOT "/cgroup.subtree_control", "+memory")) die("cgroup");
    if (symlink("/proc/self/fd", "/dev/fd") || symlink("fd/0", "/dev/stdin") ||
        symlink("fd/1", "/dev/stdout") || symlink("fd/2", "/dev/stderr"))
        die("/dev/fd");
}

void boot(void) {
    umask(022);
    load_modules();
    enter_root_disk();
    mount_kernel_filesystems();
    configure_network();
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){1 << 16, 1 << 20});
    /* Timeouts must fire however busy the guest is. */
    setpriority(PRIO_PROCESS, 0, -20);
}

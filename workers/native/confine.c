/* confine STEP... [exec PROGRAM ARGUMENT...]
 *
 * Takes each step in order, and stops with status 125 at the first that fails. A step is one or two
 * system calls. keeper/confinement decides which to take: it would spend longer on forking itself
 * than this does on all of them.
 */
#include <errno.h>
#include <fcntl.h>
#include <grp.h>
#include <linux/filter.h>
#include <linux/if.h>
#include <linux/if_tun.h>
#include <linux/seccomp.h>
#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#define REFUSED 125
#define COUNT(array) (sizeof(array) / sizeof *(array))

static unsigned long number(const char *text) { return strtoul(text, NULL, 10); }

static int make_folder(char **with) { return mkdir(with[0], number(with[1])) && errno != EEXIST; }
static int make_file(char **with) { return mknod(with[0], S_IFREG | 0644, 0) && errno != EEXIST; }
static int make_device(char **with) { return mknod(with[0], S_IFCHR | 0600, number(with[1])); }
static int give_away(char **with) { return chown(with[0], number(with[1]), -1); }
static int change_folder(char **with) { return chdir(with[0]); }
static int leave_namespaces(char **with) { return unshare(number(with[0])); }
static int set_option(char **with) { return prctl(number(with[0]), number(with[1]), 0L, 0L, 0L); }
static int set_option_if_known(char **with) { return set_option(with) && errno != EINVAL; }
static int forbid_cores(char **with) { return (void)with, setrlimit(RLIMIT_CORE, &(struct rlimit){0}); }

static int start_session(char **with) { return (void)with, setsid() < 0; }

static int write_file(char **with) {
    int file = open(with[0], O_WRONLY | O_CLOEXEC);
    return file < 0 || write(file, with[1], strlen(with[1])) < 0 || close(file);
}

static int write_file_if_allowed(char **with) {
    return write_file(with) && errno != EINVAL && errno != EACCES && errno != EROFS;
}

static int mount_at(char **with) { return mount(with[0], with[1], with[0], number(with[2]), with[3]); }

static int join_namespace(char **with) {
    int namespace = open(with[0], O_RDONLY | O_CLOEXEC);
    return namespace < 0 || setns(namespace, 0);
}

/* Frames get no virtio header: QEMU cannot restore a guest that had one onto an unplugged NIC. */
static int attach_to_tap(const char *name) {
    struct ifreq request = {.ifr_flags = IFF_TAP | IFF_NO_PI};
    snprintf(request.ifr_name, sizeof request.ifr_name, "%s", name);
    int tap = open("/dev/net/tun", O_RDWR | O_CLOEXEC);
    if (tap < 0 || ioctl(tap, TUNSETIFF, &request) || ioctl(tap, TUNGETIFF, &request))
        return -1;
    errno = ENODEV; /* we have just made it, and it leads nowhere */
    return request.ifr_flags & IFF_PERSIST ? tap : -1;
}

static int open_tap(char **with) {
    int tap = attach_to_tap(with[0]), wanted = number(with[1]);
    return tap < 0 || (tap != wanted && dup2(tap, wanted) < 0) || fcntl(wanted, F_SETFD, 0);
}

static int give_tap(char **with) {
    int tap = attach_to_tap(with[0]);
    return tap < 0 || ioctl(tap, TUNSETOWNER, number(with[1])) || close(tap);
}

/* Lets go of every other mount. Where that is refused, as on an initramfs, it just hides them. */
static int change_root(char **with) {
    if (chdir(with[0]))
        return -1;
    return syscall(SYS_pivot_root, ".", ".") ? chroot(".") : umount2(".", MNT_DETACH);
}

/* The next program gets none, even as root. The kernel refuses the number after its last. */
static int renounce_capabilities(char **with) {
    unsigned long capability = 0;
    while (!prctl(PR_CAPBSET_DROP, capability))
        capability++;
    return (void)with, errno != EINVAL;
}

static int become(char **with) {
    uid_t id = number(with[0]);
    return setgroups(0, NULL) || setresgid(id, id, id) || setresuid(id, id, id);
}

/* Its argument is a pidfd of the parent, which may have gone already. */
static int die_with_parent(char **with) {
    struct pollfd parent = {number(with[0]), POLLIN, 0};
    errno = ESRCH;
    return prctl(PR_SET_PDEATHSIG, SIGKILL) || poll(&parent, 1, 0) || close(parent.fd);
}

static int answer_unmade(int call, int error) {
    struct sock_filter filter[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | error),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    return prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){COUNT(filter), filter});
}

static int skip_fsync(char **with) { return (void)with, answer_unmade(SYS_fsync, 0); }

/* A mapping that grew would show more of its file. realloc copies instead. */
static int forbid_mremap(char **with) { return (void)with, answer_unmade(SYS_mremap, EPERM); }

static int execute(char **with) { return execv(with[0], with); }

static const struct step {
    const char *name;
    int arguments;
    int (*take)(char **with);
} STEPS[] = {
    {"mkdir", 2, make_folder},
    {"touch", 1, make_file},
    {"mknod", 2, make_device},
    {"chown", 2, give_away},
    {"chdir", 1, change_folder},
    {"write", 2, write_file},
    {"try-write", 2, write_file_if_allowed},
    {"mount", 4, mount_at},
    {"pivot-root", 1, change_root},
    {"setsid", 0, start_session},
    {"unshare", 1, leave_namespaces},
    {"setns", 1, join_namespace},
    {"open-tap", 2, open_tap},
    {"give-tap", 2, give_tap},
    {"prctl", 2, set_option},
    {"try-prctl", 2, set_option_if_known},
    {"forbid-cores", 0, forbid_cores},
    {"renounce-capabilities", 0, renounce_capabilities},
    {"become", 1, become},
    {"die-with-parent", 1, die_with_parent},
    {"skip-fsync", 0, skip_fsync},
    {"forbid-mremap", 0, forbid_mremap},
    {"exec", 1, execute},
};

int main(int count, char **words) {
    umask(022);
    for (int at = 1; at < count;) {
        const struct step *step = STEPS;
        while (step < STEPS + COUNT(STEPS) && strcmp(step->name, words[at]))
            step++;
        if (step == STEPS + COUNT(STEPS) || at + step->arguments >= count) {
            fprintf(stderr, "confine: `%s` is no step, or lacks an argument\n", words[at]);
            return 2;
        }
        if (step->take(&words[at + 1])) {
            fprintf(stderr, "cannot confine the VMM: %s %s: %m\n", step->name,
                    step->arguments ? words[at + 1] : "");
            return REFUSED;
        }
        at += 1 + step->arguments;
    }
    return 0;
}

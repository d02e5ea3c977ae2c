/* Prints all that a program can see of where it runs, as lines of "kind name<TAB>value".
 *
 *     probe [FILE]    writes to FILE, so that a build step keeps its own streams
 *     probe --host    only what a container may merely inherit from its host's kernel
 */
#include <arpa/inet.h>
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <glob.h>
#include <limits.h>
#include <mqueue.h>
#include <net/if.h>
#include <pty.h>
#include <sched.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/inotify.h>
#include <sys/mman.h>
#include <sys/personality.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>
#include <sys/resource.h>
#include <sys/shm.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>
#include <sys/utsname.h>
#include <sys/wait.h>
#include <sys/xattr.h>
#include <time.h>
#include <unistd.h>

#define KERNEL_THREAD 0x200000
#define CGROUP "/sys/fs/cgroup/"

static FILE *report;

static void say(const char *kind, const char *name, const char *format, ...) {
    char value[4096];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(value, sizeof value, format, arguments);
    va_end(arguments);
    for (char *at = value; (at = strpbrk(at, "\t\n"));) *at = *at == '\t' ? ' ' : ';';
    fprintf(report, "%s %s\t%s\n", kind, name, value);
}

/* Without its last newline, or NULL. The next call overwrites it. */
static char *content(const char *path) {
    static char text[1 << 16];
    int fd = open(path, O_RDONLY);
    ssize_t size = read(fd, text, sizeof text - 1);
    close(fd);
    if (size < 0) return NULL;
    text[size - (size && text[size - 1] == '\n')] = '\0';
    return text;
}

static bool is_among(const char *word, const char *words) {
    char padded[PATH_MAX + 2];
    snprintf(padded, sizeof padded, " %s ", word);
    return strstr(words, padded);
}

#define EACH_LINE(line, path) for (char *line, *rest = content(path); (line = strsep(&rest, "\n"));)

static void streams(void) {
    for (int fd = 0; fd < 64; fd++) {
        char path[32], *name = path + sprintf(path, "/dev/fd/");
        struct stat file;
        struct termios mode;
        if (fd == fileno(report) || fstat(fd, &file)) continue;
        sprintf(name, "%d", fd);
        int again = open(path, fd ? O_WRONLY : O_RDONLY | O_NONBLOCK);
        say("stream", name, "type %o, %s, %s", file.st_mode >> 12,
            fcntl(fd, F_GETFL) & O_NONBLOCK ? "non-blocking" : "blocking",
            again < 0 ? strerror(errno) : "can be opened again");
        close(again);
        if (tcgetattr(fd, &mode)) continue;
        say("terminal", name, "flags %o %o %o %o, erase %d, owner %d:%d, mode %o, foreground %d",
            mode.c_iflag, mode.c_oflag, mode.c_cflag, mode.c_lflag, mode.c_cc[VERASE], file.st_uid,
            file.st_gid, file.st_mode, tcgetpgrp(fd) == getpgrp());
    }
}

static void process(void) {
    for (char **each = environ; *each; each++) {
        char *value = strdup(*each), *name = strsep(&value, "=");
        say("env", name, "%s", value);
    }
    EACH_LINE(line, "/proc/self/status") {
        char *name = strsep(&line, ":");
        if (is_among(name, " Umask Uid Gid Groups TracerPid SigPnd ShdPnd SigBlk SigIgn NoNewPrivs "
                           "Seccomp CapInh CapPrm CapEff CapBnd CapAmb "))
            say("process", name, "%s", line + 1);
    }
    say("process", "cwd", "%s", get_current_dir_name());
    say("process", "nice", "%d, policy %d", getpriority(PRIO_PROCESS, 0), sched_getscheduler(0));
    say("process", "oom_score_adj", "%s", content("/proc/self/oom_score_adj"));
    say("process", "personality", "%x", personality(0xffffffff));
    say("process", "dumpable", "%d", prctl(PR_GET_DUMPABLE));
    say("process", "timer slack", "%d", prctl(PR_GET_TIMERSLACK));
    say("process", "leads its group", "%d", getpgrp() == getpid());
    say("process", "leads its session", "%d", getsid(0) == getpid());
    say("process", "is the first", "%d", getpid() == 1);

    glob_t all;
    unsigned flags, threads = 0;
    glob("/proc/[0-9]*/stat", 0, NULL, &all);
    for (size_t i = 0; i < all.gl_pathc; i++) {
        char *text = content(all.gl_pathv[i]);
        if (text && sscanf(strrchr(text, ')'), ") %*c %*d %*d %*d %*d %*d %u", &flags) == 1)
            threads += !!(flags & KERNEL_THREAD);
    }
    say("system", "kernel threads", "%u", threads);
    struct utsname system;
    uname(&system);
    say("system", "hostname", "%s", system.nodename);
    say("system", "uname", "%s %s %s", system.sysname, system.machine, system.domainname);
    say("system", "kernel", "%s", system.release);
    for (struct if_nameindex *each = if_nameindex(); each->if_name; each++)
        if (is_among(each->if_name, " lo eth0 ")) say("interface", each->if_name, "present");
}

static int describe_file(const char *path, const struct stat *file, int type, struct FTW *at) {
    (void)type, (void)at;
    char target[256] = "";
    bool is_link = readlink(path, target, sizeof target - 1) > 0;
    if (strncmp(path, "/dev/pts/", 9) || !strcmp(path, "/dev/pts/ptmx"))
        say("file", path, "%o %d:%d %d,%d %s", is_link ? S_IFLNK : file->st_mode, file->st_uid,
            file->st_gid, major(file->st_rdev), minor(file->st_rdev), target);
    bool is_skipped = is_among(path, " /proc /sys /seen /bin /usr/bin /usr/lib /usr/share ");
    return is_skipped ? FTW_SKIP_SUBTREE : FTW_CONTINUE;
}

static void files(void) {
    nftw("/", describe_file, 16, FTW_PHYS | FTW_ACTIONRETVAL);
    say("system", "/lib/modules", "%d", !access("/lib/modules", F_OK));
    say("content", "/etc/hostname", "%s", content("/etc/hostname"));
    say("content", "/etc/resolv.conf", "%s", content("/etc/resolv.conf"));
    EACH_LINE(line, "/etc/hosts") {
        char *address = strsep(&line, " \t");
        for (char *name; (name = strsep(&line, " \t"));) {
            char key[256];
            snprintf(key, sizeof key, "%s %s", name, strchr(address, ':') ? "v6" : "v4");
            if (*name) say("hosts", key, "%s", strstr(name, "local") ? address : "listed");
        }
    }
    EACH_LINE(line, "/proc/self/mountinfo") {
        char path[256], options[256], type[64];
        if (sscanf(line, "%*s %*s %*s %*s %255s %255s", path, options) != 2) continue;
        sscanf(strstr(line, " - "), " - %63s", type);
        say("mount", path, "%s", options);
        say("filesystem", path, "%s", type);
    }
    struct statvfs room;
    statvfs("/dev/shm", &room);
    say("system", "/dev/shm MiB", "%lu", room.f_blocks * room.f_bsize >> 20);
}

/* As the JVM, .NET, Node and Go find them, under either version of cgroups. */
static void resources(void) {
    char *limit = content(CGROUP "memory.max") ?: content(CGROUP "memory/memory.limit_in_bytes");
    unsigned long long mib = limit ? strtoull(limit, NULL, 10) >> 20 : 0;
    say("cgroup", "memory limit", "%llu", (mib + 127) / 128 * 128); /* the kernel keeps some */
    say("cgroup", "memory use", "%d",
        content(CGROUP "memory.current") || content(CGROUP "memory/memory.usage_in_bytes"));
    say("cgroup", "CPU quota", "%d", content(CGROUP "cpu.max") || content(CGROUP "cpu/cpu.cfs_quota_us"));
    say("cgroup", "CPU set", "%d",
        content(CGROUP "cpuset.cpus.effective") || content(CGROUP "cpuset/cpuset.cpus"));
    say("cgroup", "process limit", "%s", content(CGROUP "pids.max") ?: content(CGROUP "pids/pids.max"));
}

static int describe_sysctl(const char *path, const struct stat *file, int type, struct FTW *at) {
    if (is_among(path + at->base, " conf neigh netfilter ")) return FTW_SKIP_SUBTREE;
    /* Reading the ones that only root may would make the kernel do things. */
    char *value = type == FTW_F && file->st_mode & S_IROTH ? content(path) : NULL;
    if (value && file->st_mode & S_IWUSR) say("sysctl", path + strlen("/proc/sys/"), "%s", value);
    return FTW_CONTINUE;
}

static void inherited(void) {
    nftw("/proc/sys", describe_sysctl, 16, FTW_PHYS | FTW_ACTIONRETVAL);
    EACH_LINE(line, "/proc/self/limits") {
        char soft[32], hard[32];
        if (strncmp(line, "Max ", 4) || sscanf(line + 26, "%31s %31s", soft, hard) != 2) continue;
        *strstr(line, "  ") = '\0';
        say("limit", line + 4, "%s %s", soft, hard);
    }
    say("kernel", "huge pages", "%s", content("/sys/kernel/mm/transparent_hugepage/enabled"));
}

static bool binds(int family, const char *text, int port) {
    struct sockaddr_in four = {.sin_family = family, .sin_port = htons(port)};
    struct sockaddr_in6 six = {.sin6_family = family, .sin6_port = htons(port)};
    int fd = socket(family, SOCK_STREAM, 0);
    if (family == AF_INET) return inet_pton(family, text, &four.sin_addr) && !bind(fd, &four, sizeof four);
    return inet_pton(family, text, &six.sin6_addr) && !bind(fd, &six, sizeof six);
}

static bool maps(size_t size, int flags) {
    return mmap(0, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | flags, -1, 0) != MAP_FAILED;
}

static int scratch(const char *folder) {
    char path[64];
    sprintf(path, "%s/probe-XXXXXX", folder);
    int fd = mkstemp(path);
    return unlink(path) || write(fd, "x", 1) != 1 ? -1 : fd;
}

static bool runs_code_in(const char *folder) {
    return mmap(0, 1, PROT_READ | PROT_EXEC, MAP_PRIVATE, scratch(folder), 0) != MAP_FAILED;
}

static bool keeps_time(time_t seconds, long nanoseconds) {
    int fd = scratch("/tmp");
    struct stat file;
    return !futimens(fd, (struct timespec[]){{0}, {seconds, nanoseconds}}) && !fstat(fd, &file) &&
           file.st_mtim.tv_sec == seconds && file.st_mtim.tv_nsec == nanoseconds;
}

static bool notes_a_read(void) {
    int fd = scratch("/tmp");
    struct stat file;
    return !futimens(fd, (struct timespec[]){{1, 0}, {2, 0}}) && pread(fd, &(char){0}, 1, 0) == 1 &&
           !fstat(fd, &file) && file.st_atime > 1;
}

static bool opens_many_files(int count) {
    while (count && dup(1) >= 0) count--;
    return !count;
}

/* Each in a child, so that none changes what the next finds. */
#define CAN(what, condition)                                                                       \
    do {                                                                                           \
        int status;                                                                                \
        if (!fork()) _exit(!(condition));                                                          \
        wait(&status);                                                                             \
        say("can", what, status ? "no" : "yes");                                                   \
    } while (0)

static void abilities(void) {
    CAN("listen on port 80", binds(AF_INET, "0.0.0.0", 80));
    CAN("listen on 127.0.0.2", binds(AF_INET, "127.0.0.2", 0));
    CAN("listen on IPv6", binds(AF_INET6, "::", 0));
    CAN("listen on IPv6 loopback", binds(AF_INET6, "::1", 0));
    CAN("ping", socket(AF_INET, SOCK_DGRAM, IPPROTO_ICMP) >= 0);
    CAN("open a raw socket", socket(AF_INET, SOCK_RAW, IPPROTO_ICMP) >= 0);
    CAN("map 1 GiB", maps(1ul << 30, 0));
    CAN("reserve 16 TiB", maps(16ul << 40, MAP_NORESERVE));
    CAN("map 16 TiB", maps(16ul << 40, 0));
    CAN("lock 32 KiB", !mlock(malloc(32 << 10), 32 << 10));
    CAN("use a message queue", mq_open("/probe", O_CREAT | O_RDWR, 0600, NULL) >= 0 &&
                                   !unlink("/dev/mqueue/probe"));
    CAN("share memory", !shmctl(shmget(IPC_PRIVATE, 64 << 20, 0600), IPC_RMID, NULL));
    CAN("write in /dev/shm", scratch("/dev/shm") >= 0);
    CAN("run code in /dev/shm", runs_code_in("/dev/shm"));
    CAN("run code in /tmp", runs_code_in("/tmp"));
    CAN("open a terminal", !openpty(&(int){0}, &(int){0}, NULL, NULL, NULL));
    CAN("open /dev/tty", open("/dev/tty", O_RDWR) >= 0);
    CAN("open 2000 files", opens_many_files(2000));
    CAN("watch a folder", inotify_add_watch(inotify_init(), "/tmp", IN_CREATE) >= 0);
    CAN("lock a file", !flock(scratch("/tmp"), LOCK_EX) && !lockf(scratch("/tmp"), F_LOCK, 0));
    CAN("make a nameless file", open("/tmp", O_TMPFILE | O_RDWR, 0600) >= 0);
    CAN("punch a hole", !fallocate(scratch("/tmp"), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, 1));
    CAN("make a sparse file of 1 TiB", !ftruncate(scratch("/tmp"), 1l << 40));
    CAN("set an attribute", !fsetxattr(scratch("/tmp"), "user.probe", (char[2000]){0}, 2000, 0));
    CAN("keep nanoseconds", keeps_time(1, 123456789));
    CAN("keep the year 2100", keeps_time(4102444800, 0));
    CAN("see that a file was read", notes_a_read());
    CAN("give a file away", !fchown(scratch("/tmp"), 100000, 100000));
    CAN("become another user", !setuid(100000));
    CAN("change its root", !chroot("/tmp"));
    CAN("be traced", !ptrace(PTRACE_TRACEME, 0, 0, 0));
    CAN("write /etc/hosts", open("/etc/hosts", O_WRONLY) >= 0);
    CAN("raise its priority", !setpriority(PRIO_PROCESS, 0, -1));
    CAN("make a mount namespace", !unshare(CLONE_NEWNS));
    CAN("make a user namespace", !unshare(CLONE_NEWUSER));
}

int main(int argc, char **argv) {
    bool on_host = argc > 1 && !strcmp(argv[1], "--host");
    report = argc > 1 && !on_host ? fopen(argv[1], "w") : fdopen(dup(1), "w");
    if (!on_host) {
        streams();
        process();
        files();
        resources();
        abilities();
    }
    inherited();
    return fclose(report);
}

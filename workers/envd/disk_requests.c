/* Requests about the disk as a whole, and about its files with all that a build must keep. */
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>
#include <sys/wait.h>
#include <sys/xattr.h>
#include <unistd.h>

#include "protocol.h"
#include "requests.h"
#include "system.h"

#define NS_PER_SECOND 1000000000ull

static bool change_root(int folder) { return !fchdir(folder) && !chroot("."); }

int on_bare_disk(handler *handle, struct request *request, struct buffer *reply) {
    static int usual = -1, bare = -1;
    if (usual < 0) usual = open("/", O_PATH | O_CLOEXEC);
    if (bare < 0) bare = syscall(SYS_open_tree, AT_FDCWD, "/", CLONE_ONE_MOUNT | O_CLOEXEC);
    if (usual < 0 || bare < 0 || !change_root(bare)) return errno;
    int error = handle(request, reply);
    if (!change_root(usual)) die("chroot");
    return error;
}

static int put_attributes(const char *path, struct buffer *reply) {
    static char names[XATTR_LIST_MAX], value[XATTR_SIZE_MAX];
    ssize_t length = llistxattr(path, names, sizeof names);
    if (length < 0) return errno == ENOTSUP ? 0 : errno;
    for (char *name = names; name < names + length; name += strlen(name) + 1) {
        ssize_t size = lgetxattr(path, name, value, sizeof value);
        if (size < 0) return errno;
        put_bytes(reply, name, strlen(name));
        put_bytes(reply, value, size);
        if (reply->size > MAX_DATA_BYTES) return E2BIG;
    }
    return 0;
}

/* Does not follow a link. The reply ends with each extended attribute's name and value. */
int inspect_path(struct request *request, struct buffer *reply) {
    const char *path = take_text(request);
    if (request->malformed) return EPROTO;
    struct stat file;
    char target[PATH_MAX];
    if (lstat(path, &file)) return errno;
    ssize_t length = S_ISLNK(file.st_mode) ? readlink(path, target, sizeof target) : 0;
    put_number(reply, file.st_mode);
    put_number(reply, file.st_uid);
    put_number(reply, file.st_gid);
    put_number(reply, MAX(file.st_mtim.tv_sec, 0) * NS_PER_SECOND + file.st_mtim.tv_nsec);
    put_number(reply, file.st_size);
    put_number(reply, major(file.st_rdev));
    put_number(reply, minor(file.st_rdev));
    put_number(reply, file.st_nlink > 1 && !S_ISDIR(file.st_mode) ? file.st_ino : 0);
    put_bytes(reply, target, MAX(length, 0));
    return put_attributes(path, reply);
}

static bool is_folder(const char *path) {
    struct stat file;
    return !stat(path, &file) && S_ISDIR(file.st_mode);
}

/* A mode without a type asks for a hard link to `target`. */
static int create(const char *path, mode_t mode, const char *target, dev_t device) {
    switch (mode & S_IFMT) {
    case 0: return link(target, path);
    case S_IFLNK: return symlink(target, path);
    case S_IFDIR: return mkdir(path, 0700);
    default: return mknod(path, (mode & S_IFMT) | 0600, device);
    }
}

static int replace(const char *path, mode_t mode, const char *target, dev_t device) {
    if (!create(path, mode, target, device)) return 0;
    if (errno != EEXIST) return errno;
    if (S_ISDIR(mode) && is_folder(path)) return 0;
    if (!remove(path)) return create(path, mode, target, device) ? errno : 0;
    if (errno != EBUSY) return errno == ENOTEMPTY ? EISDIR : errno;
    /* It is one of the files that we mount over, so it stays a file. */
    return truncate(path, 0) ? errno : 0;
}

static int write_at(const char *path, uint64_t offset, struct bytes data) {
    int fd = open(path, O_WRONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
    if (fd < 0) return errno;
    int error = write_all(fd, data, offset);
    close(fd);
    return error;
}

static int take_attributes(const char *path, struct request *request) {
    while (request->rest.size) {
        const char *name = take_text(request);
        struct bytes value = take_bytes(request);
        if (request->malformed) return EPROTO;
        if (lsetxattr(path, name, value.data, value.size, 0) && errno != ENOTSUP) return errno;
    }
    return 0;
}

/* Offset 0 replaces what is there, though a folder is merged into a folder or a link to one. */
int place_path(struct request *request, struct buffer *reply) {
    (void)reply;
    const char *path = take_text(request), *target = take_text(request);
    bool only_if_absent = take_number(request);
    mode_t mode = take_number(request);
    uid_t uid = take_number(request);
    gid_t gid = take_number(request);
    uint64_t modified_ns = take_number(request);
    unsigned device_major = take_number(request), device_minor = take_number(request);
    uint64_t offset = take_number(request);
    struct bytes data = take_bytes(request);
    if (request->malformed) return EPROTO;

    struct stat file;
    if (only_if_absent && !lstat(path, &file)) return is_folder(path) ? 0 : ENOTDIR;
    int error = offset ? 0 : replace(path, mode, target, makedev(device_major, device_minor));
    if (!error && data.size) error = write_at(path, offset, data);
    if (error || !(mode & S_IFMT)) return error;

    /* In this order, because a new owner clears set-id bits and capabilities. */
    int follow = S_ISLNK(mode) ? AT_SYMLINK_NOFOLLOW : 0;
    struct timespec time = {modified_ns / NS_PER_SECOND, modified_ns % NS_PER_SECOND};
    if (fchownat(AT_FDCWD, path, uid, gid, follow) || (!S_ISLNK(mode) && chmod(path, mode)) ||
        utimensat(AT_FDCWD, path, (struct timespec[]){time, time}, follow))
        return errno;
    return take_attributes(path, request);
}

static int remount(unsigned long flags) {
    const unsigned long kept = MS_NOSUID | MS_NODEV | MS_NOEXEC; /* statvfs numbers them alike */
    struct statvfs root;
    if (statvfs("/", &root)) return errno;
    flags |= root.f_flag & kept;
    return mount(NULL, "/", NULL, MS_REMOUNT | MS_LAZYTIME | flags, NULL) ? errno : 0;
}

static bool has_children(void) {
    siginfo_t child;
    return !waitid(P_ALL, 0, &child, WEXITED | WNOHANG | WNOWAIT);
}

/* Kills every process, and leaves the filesystem written out, clean and read-only. The host asks
 * again for as long as the answer is EAGAIN. */
int close_disk(struct request *request, struct buffer *reply) {
    (void)request, (void)reply;
    static bool syncing;
    if (!syncing) kill(-1, SIGKILL);
    if (has_children()) return EAGAIN;
    if (!syncing) {
        syncing = true;
        if (fork() == 0) { /* it can take longer than we may stay silent */
            sync();
            _exit(0);
        }
        return EAGAIN;
    }
    syncing = false;
    int root = open("/", O_RDONLY | O_CLOEXEC);
    int error = root < 0 || syncfs(root) ? errno : 0; /* reports any write that failed */
    if (root >= 0) close(root);
    return error ? error : remount(MS_RDONLY);
}

int reopen_disk(struct request *request, struct buffer *reply) {
    (void)request, (void)reply;
    return remount(0);
}

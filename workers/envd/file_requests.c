/* Requests about files. None keeps a file open, so a snapshot can fall between any two. */
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <unistd.h>

#include "protocol.h"
#include "requests.h"
#include "system.h"

static int outcome(int returned) { return returned < 0 ? errno : 0; }

/* Appends the fields mode, size and link target. */
static int describe(int folder, const char *path, int flags, struct buffer *reply) {
    struct stat file;
    char target[PATH_MAX];
    if (fstatat(folder, path, &file, flags)) return errno;
    ssize_t length = S_ISLNK(file.st_mode) ? readlinkat(folder, path, target, sizeof target) : 0;
    put_number(reply, file.st_mode);
    put_number(reply, file.st_size);
    put_bytes(reply, target, MAX(length, 0));
    return 0;
}

/* Pipes and devices are refused: they could block PID 1, or never end. */
static int open_regular(const char *path, int flags) {
    struct stat file;
    if (!stat(path, &file) && !S_ISREG(file.st_mode)) {
        errno = S_ISDIR(file.st_mode) ? EISDIR : EINVAL;
        return -1;
    }
    return open(path, flags | O_NONBLOCK | O_NOCTTY | O_CLOEXEC, 0644);
}

int stat_path(struct request *request, struct buffer *reply) {
    const char *path = take_text(request);
    return request->malformed ? EPROTO : describe(AT_FDCWD, path, 0, reply);
}

/* Replies with entries, each the cursor that follows it, its name and its description. */
int list_folder(struct request *request, struct buffer *reply) {
    const char *path = take_text(request);
    uint64_t cursor = take_number(request);
    if (request->malformed) return EPROTO;
    DIR *folder = opendir(path);
    if (!folder) return errno;
    seekdir(folder, cursor);
    int error = 0;
    for (struct dirent *entry; !error && reply->size < MAX_DATA_BYTES && (entry = next_entry(folder));) {
        size_t before = reply->size;
        put_number(reply, telldir(folder));
        put_text(reply, entry->d_name);
        error = describe(dirfd(folder), entry->d_name, AT_SYMLINK_NOFOLLOW, reply);
        if (error == ENOENT) { /* deleted meanwhile */
            reply->size = before;
            error = 0;
        }
    }
    closedir(folder);
    return error;
}

/* Replies with MAX_DATA_BYTES, or with fewer at the end of the file. */
int read_file(struct request *request, struct buffer *reply) {
    const char *path = take_text(request);
    uint64_t offset = take_number(request);
    if (request->malformed) return EPROTO;
    int fd = open_regular(path, O_RDONLY);
    if (fd < 0) return errno;
    uint64_t size = 0;
    char *data = reserve(reply, sizeof size + MAX_DATA_BYTES) + sizeof size;
    ssize_t count = 1;
    while (size < MAX_DATA_BYTES &&
           (count = pread(fd, data + size, MAX_DATA_BYTES - size, offset + size)) > 0)
        size += count;
    int error = outcome(count);
    close(fd);
    put_number(reply, size);
    reply->size += size;
    return error;
}

int write_all(int fd, struct bytes data, uint64_t offset) {
    ssize_t count = 0;
    for (size_t done = 0; done < data.size && count >= 0; done += count)
        count = pwrite(fd, data.data + done, data.size - done, offset + done);
    return outcome(count);
}

/* A write at offset 0 starts the file afresh. */
int write_file(struct request *request, struct buffer *reply) {
    (void)reply;
    const char *path = take_text(request);
    uint64_t offset = take_number(request);
    struct bytes data = take_bytes(request);
    if (request->malformed) return EPROTO;
    int fd = open_regular(path, O_WRONLY | (offset ? 0 : O_CREAT | O_TRUNC));
    if (fd < 0) return errno;
    int error = write_all(fd, data, offset);
    close(fd);
    return error;
}

int make_folders(struct request *request, struct buffer *reply) {
    (void)reply;
    char *path = take_text(request);
    if (request->malformed || !*path) return EPROTO;
    for (char *slash = path; (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = '\0';
        if (mkdir(path, 0755) && errno != EEXIST) return errno;
    }
    if (mkdir(path, 0755) && errno != EEXIST) return errno;
    struct stat made;
    return stat(path, &made) ? errno : S_ISDIR(made.st_mode) ? 0 : ENOTDIR;
}

int make_symlink(struct request *request, struct buffer *reply) {
    (void)reply;
    const char *path = take_text(request), *target = take_text(request);
    return request->malformed ? EPROTO : outcome(symlink(target, path));
}

/* A file that is a mount point, as /etc/hosts is, can only be given another's content. */
static int overwrite(const char *from, const char *to) {
    struct statx about;
    if (statx(AT_FDCWD, to, 0, 0, &about) || !(about.stx_attributes & STATX_ATTR_MOUNT_ROOT))
        return EBUSY;
    int source = open_regular(from, O_RDONLY);
    if (source < 0) return errno;
    int target = open_regular(to, O_WRONLY | O_TRUNC);
    ssize_t count = target < 0 ? -1 : 1;
    while (count > 0) count = sendfile(target, source, NULL, INT_MAX);
    int error = outcome(count);
    close(source);
    if (target >= 0) close(target);
    return error ?: outcome(unlink(from));
}

int rename_path(struct request *request, struct buffer *reply) {
    (void)reply;
    const char *from = take_text(request), *to = take_text(request);
    if (request->malformed) return EPROTO;
    int error = outcome(rename(from, to));
    return error == EBUSY ? overwrite(from, to) : error;
}

int unlink_path(struct request *request, struct buffer *reply) {
    (void)reply;
    const char *path = take_text(request);
    return request->malformed ? EPROTO : outcome(unlink(path));
}

int change_mode(struct request *request, struct buffer *reply) {
    (void)reply;
    const char *path = take_text(request);
    mode_t mode = take_number(request);
    return request->malformed ? EPROTO : outcome(chmod(path, mode));
}

int change_owner(struct request *request, struct buffer *reply) {
    (void)reply;
    const char *path = take_text(request);
    uid_t uid = take_number(request);
    gid_t gid = take_number(request);
    return request->malformed ? EPROTO : outcome(lchown(path, uid, gid));
}

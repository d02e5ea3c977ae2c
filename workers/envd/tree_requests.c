/* Requests about trees of files. Each does a slice of the work, so that PID 1 stays responsive. */
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/xattr.h>
#include <unistd.h>

#include "entry.h"
#include "protocol.h"
#include "requests.h"
#include "system.h"

#define SLICE_NS 200000000
#define MAX_DEPTH (PATH_MAX / 2)

/* Relative paths start there, and the host cannot know where it is. */
static void put_home(struct buffer *reply) {
    char home[PATH_MAX];
    put_text(reply, getcwd(home, sizeof home) ? home : "/");
}

int describe_path(struct request *request, struct buffer *reply) {
    const char *path = take_text(request);
    if (request->malformed) return EPROTO;
    put_home(reply);
    return put_entry(AT_FDCWD, path, path, true, reply);
}

struct page {
    uint64_t finished; /* folders that are wholly listed */
    uint64_t cursor;   /* within the next */
    uint64_t deadline_ns;
    bool detailed;
};

/* Returns EAGAIN if the page filled up first. */
static int list_into(struct page *page, const char *path, struct buffer *reply) {
    DIR *folder = opendir(path);
    if (!folder) return errno;
    seekdir(folder, page->cursor);
    int error = 0;
    for (struct dirent *entry; !error && (entry = next_entry(folder));) {
        char inner[PATH_MAX + sizeof entry->d_name] = "";
        if (page->detailed) snprintf(inner, sizeof inner, "%s/%s", path, entry->d_name);
        size_t before = reply->size;
        put_number(reply, page->finished);
        put_text(reply, entry->d_name);
        error = put_entry(dirfd(folder), entry->d_name, inner, page->detailed, reply);
        if (error) reply->size = before;
        if (error == ENOENT) error = 0; /* deleted meanwhile */
        if (!error) page->cursor = telldir(folder);
        if (!error && (reply->size >= PAGE_BYTES || monotonic_ns() > page->deadline_ns))
            error = EAGAIN;
    }
    closedir(folder);
    return error;
}

/* Replies with how far it came, the home, and entries that each follow their folder's index and
 * their name. A failure ends the page, so only the first folder's is ever reported. */
int list_folders(struct request *request, struct buffer *reply) {
    struct page page = {.deadline_ns = monotonic_ns() + SLICE_NS};
    page.cursor = take_number(request);
    page.detailed = take_number(request);
    char **paths = take_texts(request);
    int error = request->malformed ? EPROTO : 0;
    const size_t progress_size = sizeof page.finished + sizeof page.cursor;
    put_raw(reply, &page, progress_size);
    put_home(reply);
    while (!error && paths[page.finished] && !(error = list_into(&page, paths[page.finished], reply)))
        page.finished++, page.cursor = 0;
    free(paths);
    memcpy(reply->data, &page, progress_size);
    return error == EAGAIN || page.finished ? 0 : error;
}

/* Only a folder that could itself be removed is entered, so neither a mount nor the root ever is. */
static int remove_at(int parent, const char *name, uint64_t deadline_ns, int depth) {
    if (!unlinkat(parent, name, 0) || (errno == EISDIR && !unlinkat(parent, name, AT_REMOVEDIR)))
        return monotonic_ns() > deadline_ns ? EAGAIN : 0;
    if (errno != ENOTEMPTY) return errno == ENOENT ? 0 : errno;
    if (depth > MAX_DEPTH) return ENAMETOOLONG;

    int fd = openat(parent, name, O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    if (fd < 0) return errno;
    DIR *folder = fdopendir(fd);
    if (!folder) return close(fd), ENOMEM;
    int error = 0;
    for (struct dirent *entry; !error && (entry = next_entry(folder));)
        error = remove_at(fd, entry->d_name, deadline_ns, depth + 1);
    closedir(folder);
    if (error || !unlinkat(parent, name, AT_REMOVEDIR)) return error;
    return errno == ENOTEMPTY ? EAGAIN : errno;
}

/* The host asks again for as long as the answer is EAGAIN. */
int remove_tree(struct request *request, struct buffer *reply) {
    (void)reply;
    const char *path = take_text(request);
    return request->malformed ? EPROTO : remove_at(AT_FDCWD, path, monotonic_ns() + SLICE_NS, 0);
}

int set_attribute(struct request *request, struct buffer *reply) {
    (void)reply;
    const char *path = take_text(request), *name = take_text(request);
    bool present = take_number(request);
    struct bytes value = take_bytes(request);
    if (request->malformed) return EPROTO;
    if (present) return setxattr(path, name, value.data, value.size, 0) ? errno : 0;
    return removexattr(path, name) && errno != ENODATA ? errno : 0;
}

#include "watcher.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/inotify.h>
#include <unistd.h>

#include "protocol.h"
#include "system.h"

#define MAX_WATCHERS 64
#define MAX_FOLDERS 8192 /* for each */
#define CHANGES \
    (IN_CREATE | IN_MODIFY | IN_ATTRIB | IN_DELETE | IN_MOVE | IN_DELETE_SELF | IN_MOVE_SELF)

struct folder {
    int descriptor;
    char *path; /* relative to the root */
};

static struct watcher *watchers;

struct watcher *find_watcher(const char *id) {
    struct watcher *watcher = watchers;
    while (watcher && (watcher->source.fd < 0 || strcmp(watcher->id, id))) watcher = watcher->next;
    if (watcher) watcher->used_ms = awake_ms();
    return watcher;
}

static void record(struct watcher *watcher, uint32_t mask, const char *path) {
    if (watcher->events.size + strlen(path) + 64 > MAX_DATA_BYTES) mask = IN_Q_OVERFLOW;
    if (mask == IN_Q_OVERFLOW && watcher->overflowed) return;
    watcher->overflowed = mask == IN_Q_OVERFLOW;
    put_number(&watcher->events, mask);
    put_text(&watcher->events, watcher->overflowed ? "" : path);
}

static bool join(char joined[PATH_MAX], const char *folder, const char *name) {
    return snprintf(joined, PATH_MAX, "%s%s%s", folder, *folder && *name ? "/" : "", name) < PATH_MAX;
}

static struct folder *find_folder(struct watcher *watcher, int descriptor) {
    for (size_t i = watcher->folder_count; i--;)
        if (watcher->folders[i].descriptor == descriptor) return &watcher->folders[i];
    return NULL;
}

static int add_folder(struct watcher *watcher, const char *path) {
    char full[PATH_MAX];
    if (!join(full, watcher->root, path)) return ENAMETOOLONG;
    if (watcher->folder_count == MAX_FOLDERS) return ERROR_TOO_MANY_WATCHES;
    int flags = IN_ONLYDIR | IN_EXCL_UNLINK | IN_MASK_CREATE | (*path ? IN_DONT_FOLLOW : 0);
    int descriptor = inotify_add_watch(watcher->source.fd, full, CHANGES | flags);
    if (descriptor < 0) return errno == ENOSPC ? ERROR_TOO_MANY_WATCHES : errno;
    char *copy = strcpy(allocate(strlen(path) + 1), path);
    watcher->folders[watcher->folder_count++] = (struct folder){descriptor, copy};
    return 0;
}

/* What a new folder gained before it was watched has no event of its own, so `is_new` adds one.
 * An inner folder that is gone or forbidden is passed over. */
static int add_tree(struct watcher *watcher, const char *top, bool is_new) {
    size_t next = watcher->folder_count;
    int error = add_folder(watcher, top);
    for (; !error && watcher->recursive && next < watcher->folder_count; next++) {
        const char *parent = watcher->folders[next].path;
        char path[PATH_MAX];
        DIR *folder = join(path, watcher->root, parent) ? opendir(path) : NULL;
        for (struct dirent *entry; folder && !error && (entry = next_entry(folder));) {
            if (!join(path, parent, entry->d_name)) continue;
            if (is_new) record(watcher, IN_CREATE, path);
            if (entry->d_type == DT_DIR && add_folder(watcher, path) == ERROR_TOO_MANY_WATCHES)
                error = ERROR_TOO_MANY_WATCHES;
        }
        if (folder) closedir(folder);
    }
    return error;
}

static void forget_folder(struct watcher *watcher, struct folder *folder) {
    free(folder->path);
    *folder = watcher->folders[--watcher->folder_count];
}

static void drop_tree(struct watcher *watcher, const char *top) {
    size_t length = strlen(top);
    for (size_t i = watcher->folder_count; i--;) {
        struct folder *folder = &watcher->folders[i];
        if (strncmp(folder->path, top, length) || !strchr("/", folder->path[length])) continue;
        inotify_rm_watch(watcher->source.fd, folder->descriptor);
        forget_folder(watcher, folder);
    }
}

static void take_event(struct watcher *watcher, const struct inotify_event *event) {
    char path[PATH_MAX];
    struct folder *folder = find_folder(watcher, event->wd);
    if (event->mask & IN_Q_OVERFLOW) record(watcher, IN_Q_OVERFLOW, "");
    if (folder && event->mask & IN_IGNORED) forget_folder(watcher, folder);
    if (!folder || !(event->mask & CHANGES)) return;
    if (!event->len && *folder->path) return; /* its parent reports it too */
    if (!join(path, folder->path, event->len ? event->name : "")) return;
    record(watcher, event->mask & CHANGES, path);

    if (!watcher->recursive || !(event->mask & IN_ISDIR)) return;
    if (event->mask & IN_MOVED_FROM) drop_tree(watcher, path);
    if (!(event->mask & (IN_CREATE | IN_MOVED_TO)) || enter_service(watcher->service)) return;
    act_as(&watcher->account);
    if (add_tree(watcher, path, event->mask & IN_CREATE) == ERROR_TOO_MANY_WATCHES)
        record(watcher, IN_Q_OVERFLOW, "");
    act_as_root();
    leave_service();
}

/* While the host is behind, events wait in the kernel's queue, which has a limit of its own. */
static void take_events(struct watch *source) {
    struct watcher *watcher = (struct watcher *)source;
    _Alignas(struct inotify_event) char batch[4096];
    bool has_room = watcher->events.size < MAX_DATA_BYTES / 4;
    watch_for(source, has_room ? EPOLLIN : 0);
    ssize_t size = has_room ? read(source->fd, batch, sizeof batch) : 0;
    for (char *at = batch; at - batch < size;) {
        const struct inotify_event *event = (const struct inotify_event *)at;
        take_event(watcher, event);
        at += sizeof *event + event->len;
    }
}

int start_watcher(const char *id, const struct account *account, const char *path, bool recursive,
                  uint64_t lease_ms) {
    size_t count = 0;
    for (struct watcher *other = watchers; other; other = other->next) count += other->source.fd >= 0;
    int fd = count < MAX_WATCHERS ? inotify_init1(IN_NONBLOCK | IN_CLOEXEC) : -1;
    if (fd < 0) return ERROR_TOO_MANY_WATCHES;

    struct watcher *watcher = allocate(sizeof *watcher);
    *watcher = (struct watcher){.source = {.fd = fd, .ready = take_events},
                                .account = *account,
                                .recursive = recursive,
                                .lease_ms = lease_ms,
                                .used_ms = awake_ms(),
                                .next = watchers};
    watcher->folders = allocate((recursive ? MAX_FOLDERS : 1) * sizeof *watcher->folders);
    snprintf(watcher->id, sizeof watcher->id, "%s", id);
    strcpy(watcher->service, service.name);
    watchers = watcher;

    char home[PATH_MAX];
    act_as(account);
    bool fits = join(watcher->root, *path != '/' && getcwd(home, sizeof home) ? home : "", path);
    int error = fits ? add_tree(watcher, "", false) : ENAMETOOLONG;
    act_as_root();
    if (error) watch_close(&watcher->source);
    watch_for(&watcher->source, EPOLLIN);
    return error;
}

void watcher_acknowledge(struct watcher *watcher, uint64_t offset) {
    struct buffer *events = &watcher->events;
    size_t freed = offset > watcher->start ? MIN(offset - watcher->start, events->size) : 0;
    if (freed) memmove(events->data, events->data + freed, events->size -= freed);
    watcher->start += freed;
    watcher->overflowed &= events->size > 0;
    take_events(&watcher->source);
}

uint64_t tend_watchers(void) {
    uint64_t now = awake_ms(), next = NEVER;
    for (struct watcher **link = &watchers, *watcher; (watcher = *link);) {
        if (watcher->waiters) watcher->used_ms = now;
        if (now - watcher->used_ms >= watcher->lease_ms) watch_close(&watcher->source);
        if (watcher->source.fd >= 0 || watcher->waiters) {
            next = MIN(next, watcher->used_ms + watcher->lease_ms);
            link = &watcher->next;
            continue;
        }
        *link = watcher->next;
        while (watcher->folder_count) forget_folder(watcher, watcher->folders);
        free(watcher->folders);
        free(watcher->events.data);
        free(watcher);
    }
    return next;
}

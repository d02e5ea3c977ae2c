/* The changes under a folder, kept for the host, remembered by id and read by offset. */
#pragma once

#include "account.h"
#include "fields.h"
#include "loop.h"
#include "roots.h"

#define MAX_WATCHER_ID 64

struct watcher {
    struct watch source; /* first, so that its callback finds the rest; -1 once it has stopped */
    char id[MAX_WATCHER_ID + 1], service[MAX_SERVICE_NAME + 1], root[PATH_MAX];
    struct account account; /* whose rights it has */
    bool recursive;
    struct folder *folders;
    size_t folder_count;
    struct buffer events; /* each an inotify mask, and a path relative to the root */
    uint64_t start;       /* the offset of the first of them */
    bool overflowed;      /* the last of them says so */
    uint64_t lease_ms, used_ms;
    unsigned waiters; /* requests that point at it */
    struct watcher *next;
};

/* Finding it renews its lease. A stopped one is not found. */
struct watcher *find_watcher(const char *id);
/* Returns an error number, or 0. */
int start_watcher(const char *id, const struct account *account, const char *path, bool recursive,
                  uint64_t lease_ms);
/* Frees the events before `offset`, and takes in any that the kernel holds. */
void watcher_acknowledge(struct watcher *watcher, uint64_t offset);
/* Stops those whose lease has run out, and frees stopped ones. Returns when it must next be called. */
uint64_t tend_watchers(void);

/* Requests about watchers. */
#include <errno.h>
#include <string.h>

#include "requests.h"
#include "waiting.h"
#include "watcher.h"

int watch_folder(struct request *request, struct buffer *reply) {
    (void)reply;
    const char *id = take_text(request), *user = take_text(request), *path = take_text(request);
    bool recursive = take_number(request);
    uint64_t lease_ms = take_number(request);
    if (request->malformed || strlen(id) > MAX_WATCHER_ID) return EPROTO;
    struct account account;
    if (!find_account(user, &account)) return ERROR_NO_USER;
    return find_watcher(id) ? 0 : start_watcher(id, &account, path, recursive, lease_ms);
}

static bool has_events(const struct waiter *waiter) {
    const struct watcher *watcher = waiter->subject;
    return watcher->events.size || watcher->source.fd < 0;
}

/* Replies with the root, the offset that follows the events, and the events. */
static int report_events(const struct waiter *waiter, struct buffer *reply) {
    const struct watcher *watcher = waiter->subject;
    if (watcher->source.fd < 0) return ERROR_NO_WATCHER;
    put_text(reply, watcher->root);
    put_number(reply, watcher->start + watcher->events.size);
    put_raw(reply, watcher->events.data, watcher->events.size);
    return 0;
}

int read_changes(struct request *request, struct buffer *reply) {
    (void)reply;
    struct watcher *watcher = find_watcher(take_text(request));
    uint64_t offset = take_number(request), wait_ms = take_number(request);
    if (request->malformed) return EPROTO;
    if (!watcher) return ERROR_NO_WATCHER;
    watcher_acknowledge(watcher, offset);
    struct waiter waiter = {.is_satisfied = has_events,
                            .report = report_events,
                            .subject = watcher,
                            .holds = &watcher->waiters};
    return park(request, waiter, wait_ms);
}

int stop_watching_folder(struct request *request, struct buffer *reply) {
    (void)reply;
    struct watcher *watcher = find_watcher(take_text(request));
    if (!watcher) return ERROR_NO_WATCHER;
    watch_close(&watcher->source);
    return 0;
}

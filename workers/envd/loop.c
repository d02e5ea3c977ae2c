#include "loop.h"

#include <sys/epoll.h>
#include <unistd.h>

#include "system.h"

/* Some VMMs let the guest's clock leap over a pause. We wake at least once a tick while a deadline
 * is pending, so a much longer gap was such a leap. */
#define TICK_MS 500
#define LEAP_MS 2000

static int poller;

void loop_start(void) {
    poller = epoll_create1(EPOLL_CLOEXEC);
    if (poller < 0) die("epoll_create1");
}

void watch_for(struct watch *watch, uint32_t events) {
    if (watch->fd < 0 || watch->events == events) return;
    int change = !watch->events ? EPOLL_CTL_ADD : events ? EPOLL_CTL_MOD : EPOLL_CTL_DEL;
    struct epoll_event event = {.events = events, .data.ptr = watch};
    if (!epoll_ctl(poller, change, watch->fd, &event)) watch->events = events;
}

void watch_close(struct watch *watch) {
    if (watch->fd < 0) return;
    watch_for(watch, 0);
    close(watch->fd);
    watch->fd = -1;
}

void loop_once(uint64_t deadline_ms) {
    uint64_t now = awake_ms();
    int wait_ms = -1;
    if (deadline_ms != NEVER) wait_ms = deadline_ms > now ? MIN(deadline_ms - now, TICK_MS) : 0;

    struct epoll_event events[64];
    int count = epoll_wait(poller, events, COUNT(events), wait_ms);
    for (int i = 0; i < count; i++) {
        struct watch *watch = events[i].data.ptr;
        if (watch->fd >= 0) watch->ready(watch);
    }
}

uint64_t awake_ms(void) {
    static uint64_t awake, last_seen;
    uint64_t now = monotonic_ns() / 1000000;
    awake += now - last_seen > LEAP_MS ? TICK_MS : now - last_seen;
    last_seen = now;
    return awake;
}

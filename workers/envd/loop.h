/* The event loop, and the clock that its deadlines are measured on. */
#pragma once

#include <stdint.h>

#define NEVER UINT64_MAX

struct watch {
    int fd; /* -1 once closed */
    uint32_t events;
    void (*ready)(struct watch *watch);
};

void loop_start(void);
/* Replaces the epoll events that `watch` waits for; 0 waits for none. */
void watch_for(struct watch *watch, uint32_t events);
void watch_close(struct watch *watch);
/* Runs the callbacks of ready watches, waiting for one until `deadline_ms` at the latest. */
void loop_once(uint64_t deadline_ms);
/* Milliseconds for which the guest has run. It does not count pauses. */
uint64_t awake_ms(void);

#include "waiting.h"

#include <stdlib.h>
#include <string.h>

#include "link.h"
#include "loop.h"
#include "requests.h"
#include "system.h"

static struct waiter *waiters;

int park(const struct request *request, struct waiter waiter, uint64_t wait_ms) {
    waiter.request_id = request->id;
    waiter.deadline_ms = awake_ms() + wait_ms;
    waiter.next = waiters;
    ++*waiter.holds;
    waiters = memcpy(allocate(sizeof waiter), &waiter, sizeof waiter);
    return ANSWER_LATER;
}

static void unpark(struct waiter **link) {
    struct waiter *waiter = *link;
    *link = waiter->next;
    --*waiter->holds;
    free(waiter);
}

uint64_t answer_waiting_requests(void) {
    static struct buffer reply;
    uint64_t now = awake_ms(), next = NEVER;
    for (struct waiter **link = &waiters, *waiter; (waiter = *link);) {
        if (now < waiter->deadline_ms && !waiter->is_satisfied(waiter)) {
            next = MIN(next, waiter->deadline_ms);
            link = &waiter->next;
            continue;
        }
        reply.size = 0;
        int error = waiter->report ? waiter->report(waiter, &reply) : 0;
        if (error) reply.size = 0;
        link_reply(waiter->request_id, error, &reply);
        unpark(link);
    }
    return next;
}

void forget_waiting_requests(void) {
    while (waiters) unpark(&waiters);
}

/* Requests that are answered later: when what they wait for has happened, or at their deadline. */
#pragma once

#include "fields.h"
#include "protocol.h"

struct waiter {
    bool (*is_satisfied)(const struct waiter *waiter);
    /* Appends the reply's fields and returns 0, or returns an error number. NULL for no fields. */
    int (*report)(const struct waiter *waiter, struct buffer *reply);
    void *subject;
    unsigned *holds; /* counts the subject's waiters, so that it is not freed under them */
    enum wait_kind kind;
    uint64_t offsets[2];
    size_t limit;
    uint64_t request_id, deadline_ms;
    struct waiter *next;
};

/* Returns ANSWER_LATER. */
int park(const struct request *request, struct waiter waiter, uint64_t wait_ms);
/* Answers those that are due. Returns when it must next be called. */
uint64_t answer_waiting_requests(void);
void forget_waiting_requests(void);

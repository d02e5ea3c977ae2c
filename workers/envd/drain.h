/* The time after a command's first process has exited, in which others may still hold its output.
 * They may be filters with its last words, or servers that will never let go. */
#pragma once

#include <sys/types.h>

#include "output.h"

struct drain {
    uint64_t began_ms, ends_ms, next_look_ms;
    uint64_t written; /* by the time it began */
    ino_t input;      /* the command's own stdin, which a server may inherit with unread data */
    bool filtering;
};

void drain_begin(struct drain *drain, const struct output outputs[2], int input);
/* Ends the outputs once it has waited long enough. Returns when it must next be called. */
uint64_t drain_tend(struct drain *drain, struct output outputs[2], int cgroup);

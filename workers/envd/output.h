/* One output stream of a command or a connection, kept in the guest and read by offset. */
#pragma once

#include "fields.h"
#include "loop.h"
#include "protocol.h"

/* No more than this can be waiting in a pipe. */
#define LARGEST_PIPE (1 << 20)

struct output {
    struct watch source; /* first, so that its callback finds the rest */
    enum overflow overflow;
    char *ring; /* NULL once released */
    size_t capacity;
    uint64_t total;        /* bytes that the command wrote */
    uint64_t acknowledged; /* bytes that BLOCK_WRITER may overwrite */
    uint64_t last_offset;  /* where the stream ends at the latest, once it is being ended */
    uint64_t written_ms;
    bool complete;
    bool failed;    /* it ended with an error */
    bool left_open; /* it was ended while something could still write to it */
    bool cut;       /* and that had more to write */
};

/* Takes over `fd`; -1 makes a stream that is complete and empty. */
void output_open(struct output *output, int fd, enum overflow overflow, size_t capacity);
/* Keep what has been written so far, and discard what is written later. */
void output_finish(struct output *output);
void output_acknowledge(struct output *output, uint64_t offset);
void output_stop_blocking(struct output *output);
void output_resume_blocking(struct output *output);
/* Nothing more can be kept until some is acknowledged. */
bool output_is_blocked(const struct output *output);
/* The offset just past the last byte that was kept. */
uint64_t output_end(const struct output *output);
size_t output_held(const struct output *output);
/* Appends the fields start, end, total, complete and the data from `offset` on. */
void output_read(const struct output *output, uint64_t offset, size_t limit, struct buffer *reply);
void output_release(struct output *output);

#include "output.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <unistd.h>

#include "system.h"

static bool keeps_more(const struct output *output) {
    if (output->complete || !output->ring) return false;
    return output->overflow != KEEP_FIRST || output->total < output->capacity;
}

/* How much may be read without wrapping round the ring or overwriting unread bytes. */
static size_t room(const struct output *output) {
    size_t until_wrap = output->capacity - output->total % output->capacity;
    if (output->overflow != BLOCK_WRITER) return until_wrap;
    return MIN(until_wrap, output->capacity - (output->total - output->acknowledged));
}

/* Reads once, so that a flood cannot starve the loop. Returns whether there may be more. */
static bool read_source(struct output *output) {
    static char discarded[64 << 10];
    bool keep = keeps_more(output);
    size_t size = keep ? room(output) : sizeof discarded;
    watch_for(&output->source, size ? EPOLLIN : 0);
    if (!size) return false;

    char *into = keep ? output->ring + output->total % output->capacity : discarded;
    ssize_t count = read(output->source.fd, into, size);
    if (count > 0) {
        if (!output->complete) output->total += count;
        output->written_ms = awake_ms();
        if (output->total >= output->last_offset || output->complete)
            output->complete = output->left_open = output->cut = true;
    } else if (count < 0 && errno == EAGAIN) {
        if (output->last_offset != NEVER) output->complete = output->left_open = true;
    } else {
        watch_close(&output->source);
        output->cut &= output->complete; /* if its end came first, nothing was lost after all */
        output->complete = true;
        output->failed = count < 0;
    }
    return count > 0;
}

static void drain(struct output *output) {
    while (!output->complete && read_source(output)) {}
}

static void on_readable(struct watch *source) {
    struct output *output = (struct output *)source;
    if (output->last_offset == NEVER || output->complete)
        read_source(output);
    else
        drain(output);
}

void output_open(struct output *output, int fd, enum overflow overflow, size_t capacity) {
    *output = (struct output){.source = {.fd = fd, .ready = on_readable},
                              .overflow = overflow,
                              .capacity = capacity,
                              .last_offset = NEVER,
                              .complete = fd < 0};
    if (fd < 0) return;
    /* Only the pages that output reaches cost memory. */
    char *ring = mmap(NULL, capacity, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (ring != MAP_FAILED) {
        madvise(ring, capacity, MADV_DONTFORK);
        madvise(ring, capacity, MADV_NOHUGEPAGE);
        output->ring = ring;
    }
    fcntl(fd, F_SETFL, O_NONBLOCK);
    watch_for(&output->source, EPOLLIN);
}

void output_finish(struct output *output) {
    output->last_offset = output->total + LARGEST_PIPE;
    drain(output);
}

void output_acknowledge(struct output *output, uint64_t offset) {
    output->acknowledged = MAX(output->acknowledged, MIN(offset, output->total));
    watch_for(&output->source, EPOLLIN);
    if (output->last_offset != NEVER) drain(output);
}

void output_stop_blocking(struct output *output) {
    if (output->overflow == BLOCK_WRITER) output->overflow = KEEP_LAST;
    output_acknowledge(output, 0);
}

void output_resume_blocking(struct output *output) {
    output->overflow = BLOCK_WRITER;
    output_acknowledge(output, output->total - output_held(output));
}

bool output_is_blocked(const struct output *output) { return keeps_more(output) && !room(output); }

uint64_t output_end(const struct output *output) {
    return output->overflow == KEEP_FIRST ? MIN(output->total, output->capacity) : output->total;
}

size_t output_held(const struct output *output) {
    return output->ring ? MIN(output->total, output->capacity) : 0;
}

void output_read(const struct output *output, uint64_t offset, size_t limit, struct buffer *reply) {
    uint64_t end = output_end(output);
    uint64_t start = MIN(MAX(offset, end - output_held(output)), end);
    size_t size = MIN(end - start, limit);
    put_number(reply, start);
    put_number(reply, end);
    put_number(reply, output->total);
    put_number(reply, output->complete);
    put_number(reply, size);
    if (!size) return;
    size_t position = start % output->capacity;
    size_t before_wrap = MIN(size, output->capacity - position);
    put_raw(reply, output->ring + position, before_wrap);
    put_raw(reply, output->ring, size - before_wrap);
}

void output_release(struct output *output) {
    if (output->ring) munmap(output->ring, output->capacity);
    output->ring = NULL;
    watch_for(&output->source, EPOLLIN);
}

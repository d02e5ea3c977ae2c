/* A message is a row of fields: little-endian 64-bit numbers, and bytes that follow their length. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct bytes {
    char *data;
    size_t size;
};

struct request {
    uint64_t id;
    struct bytes rest;
    bool malformed; /* set by any take_ that ran out, so a handler checks once */
};

struct buffer {
    char *data;
    size_t size, capacity;
};

uint64_t take_number(struct request *request);
struct bytes take_bytes(struct request *request);
/* Text is sent with its terminating NUL. */
char *take_text(struct request *request);
/* A count, then that many texts. The caller frees the NULL-terminated array. */
char **take_texts(struct request *request);

/* Makes room for `size` more bytes and returns where they go. */
char *reserve(struct buffer *buffer, size_t size);
void put_raw(struct buffer *buffer, const void *data, size_t size);
void put_number(struct buffer *buffer, uint64_t number);
void put_bytes(struct buffer *buffer, const void *data, size_t size);
/* Without its NUL. */
void put_text(struct buffer *buffer, const char *text);

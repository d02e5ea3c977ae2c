#include "fields.h"

#include <stdlib.h>
#include <string.h>

#include "system.h"

static char *take_raw(struct request *request, size_t size) {
    if (size > request->rest.size) {
        request->malformed = true;
        return NULL;
    }
    char *data = request->rest.data;
    request->rest.data += size;
    request->rest.size -= size;
    return data;
}

uint64_t take_number(struct request *request) {
    uint64_t number = 0;
    char *data = take_raw(request, sizeof number);
    if (data) memcpy(&number, data, sizeof number);
    return number;
}

struct bytes take_bytes(struct request *request) {
    size_t size = take_number(request);
    char *data = take_raw(request, size);
    return (struct bytes){data, data ? size : 0};
}

char *take_text(struct request *request) {
    struct bytes text = take_bytes(request);
    if (text.size && !text.data[text.size - 1]) return text.data;
    request->malformed = true;
    return "";
}

char **take_texts(struct request *request) {
    size_t count = take_number(request);
    if (count > request->rest.size) {
        request->malformed = true;
        count = 0;
    }
    char **texts = allocate((count + 1) * sizeof *texts);
    for (size_t i = 0; i < count; i++) texts[i] = take_text(request);
    return texts;
}

char *reserve(struct buffer *buffer, size_t size) {
    if (buffer->size + size > buffer->capacity) {
        buffer->capacity = 2 * (buffer->size + size);
        buffer->data = realloc(buffer->data, buffer->capacity);
        if (!buffer->data) die("realloc");
    }
    return buffer->data + buffer->size;
}

void put_raw(struct buffer *buffer, const void *data, size_t size) {
    if (!size) return;
    memcpy(reserve(buffer, size), data, size);
    buffer->size += size;
}

void put_number(struct buffer *buffer, uint64_t number) { put_raw(buffer, &number, sizeof number); }

void put_bytes(struct buffer *buffer, const void *data, size_t size) {
    put_number(buffer, size);
    put_raw(buffer, data, size);
}

void put_text(struct buffer *buffer, const char *text) { put_bytes(buffer, text, strlen(text)); }

/* The connection to the host: frames in, frames out. The guest only ever answers. */
#pragma once

#include "fields.h"

typedef void request_handler(uint32_t operation, struct request *request);

/* `transport` is "vsock" or "serial". */
void link_start(const char *transport, request_handler *handler);
void link_reply(uint64_t id, uint32_t error, const struct buffer *fields);
/* Drops the replies that were meant for an earlier connection. */
void link_forget_replies(void);

/* envd's framing and field parsers between stdin and stdout, with none of its operations.
 * A request's code lists the fields to take, two bits each, and the reply holds what was taken. */
#include <errno.h>
#include <stdlib.h>

#include "link.c"

enum { NUMBER, BYTES, TEXT, TEXTS };

static void echo_field(int kind, struct request *request, struct buffer *reply) {
    if (kind == NUMBER) put_number(reply, take_number(request));
    if (kind == TEXT) put_text(reply, take_text(request));
    if (kind == BYTES) {
        struct bytes bytes = take_bytes(request);
        put_bytes(reply, bytes.data, bytes.size);
    }
    if (kind == TEXTS) {
        char **texts = take_texts(request);
        for (char **text = texts; *text; text++) put_text(reply, *text);
        free(texts);
    }
}

static void echo(uint32_t kinds, struct request *request) {
    static struct buffer reply;
    /* A copy of just its size, so that the sanitizer sees a read beyond it. */
    char *copy = memcpy(allocate(request->rest.size), request->rest.data, request->rest.size);
    request->rest.data = copy;
    reply.size = 0;
    for (; kinds > 1; kinds >>= 2) echo_field(kinds & 3, request, &reply);
    if (request->malformed) reply.size = 0;
    link_reply(request->id, request->malformed ? EPROTO : 0, &reply);
    free(copy);
}

int main(void) {
    handle = echo;
    host.fd = STDOUT_FILENO;
    exchange(&(struct watch){.fd = STDIN_FILENO});
    return 0;
}

/* Requests about connections. Both directions go by offset, so each request may be repeated. */
#include <errno.h>
#include <string.h>
#include <sys/socket.h>

#include "connection.h"
#include "requests.h"
#include "system.h"
#include "waiting.h"

/* Call it after taking the other fields: it also checks that they were all there. */
static int look_up(const struct request *request, const char *id, struct connection **connection) {
    if (request->malformed) return EPROTO;
    *connection = find_connection(id);
    return *connection && (*connection)->state == OPEN ? 0 : ERROR_NO_CONNECTION;
}

static int park_on(struct connection *connection, const struct request *request,
                   struct waiter waiter, uint64_t wait_ms) {
    waiter.subject = connection;
    waiter.holds = &connection->waiters;
    return park(request, waiter, wait_ms);
}

static bool has_dialled(const struct waiter *waiter) {
    const struct connection *connection = waiter->subject;
    return connection->state != DIALLING;
}

static int report_dialling(const struct waiter *waiter, struct buffer *reply) {
    (void)reply;
    struct connection *connection = waiter->subject;
    if (connection->state == DIALLING) { /* the server's backlog is full */
        connection->error = ETIMEDOUT;
        connection_close(connection, true);
    }
    if (connection->state == OPEN) return 0;
    return connection->error ? connection->error : ERROR_NO_CONNECTION;
}

int connect_port(struct request *request, struct buffer *reply) {
    (void)reply;
    const char *id = take_text(request);
    uint64_t port = take_number(request);
    uint64_t lease_ms = take_number(request);
    uint64_t wait_ms = take_number(request);
    if (request->malformed || strlen(id) > MAX_CONNECTION_ID || port > UINT16_MAX) return EPROTO;
    struct connection *connection = find_connection(id);
    if (!connection && !(connection = dial(id, port, lease_ms))) return ERROR_TOO_MANY_CONNECTIONS;
    struct waiter waiter = {.is_satisfied = has_dialled, .report = report_dialling};
    return park_on(connection, request, waiter, wait_ms);
}

static bool has_received(const struct waiter *waiter) {
    const struct connection *connection = waiter->subject;
    const struct output *received = &connection->received;
    return connection->state == CLOSED || received->complete ||
           output_end(received) > waiter->offsets[0];
}

/* A reset is reported once all that came before it has been read. */
static int report_received(const struct waiter *waiter, struct buffer *reply) {
    const struct connection *connection = waiter->subject;
    const struct output *received = &connection->received;
    if (connection->state == CLOSED) return ERROR_NO_CONNECTION;
    bool all_read = received->complete && waiter->offsets[0] >= output_end(received);
    if (all_read && (received->failed || connection->error)) return ECONNRESET;
    output_read(received, waiter->offsets[0], MAX_DATA_BYTES, reply);
    put_number(reply, received->failed || connection->error);
    return 0;
}

/* Asking for an offset frees what lies before it. */
int receive_data(struct request *request, struct buffer *reply) {
    (void)reply;
    struct connection *connection;
    struct waiter waiter = {.is_satisfied = has_received, .report = report_received};
    const char *id = take_text(request);
    waiter.offsets[0] = take_number(request);
    uint64_t wait_ms = take_number(request);
    int error = look_up(request, id, &connection);
    if (error) return error;
    output_acknowledge(&connection->received, waiter.offsets[0]);
    return park_on(connection, request, waiter, wait_ms);
}

static bool has_room(const struct waiter *waiter) {
    const struct connection *connection = waiter->subject;
    return connection->state == CLOSED || !connection->sink.events;
}

static int report_taken(const struct waiter *waiter, struct buffer *reply) {
    put_number(reply, waiter->limit);
    return 0;
}

/* Replies with how much of the data has been taken. If that is not all, it first waits for room. */
int send_data(struct request *request, struct buffer *reply) {
    struct connection *connection;
    const char *id = take_text(request);
    uint64_t offset = take_number(request);
    struct bytes data = take_bytes(request);
    bool last = take_number(request);
    uint64_t wait_ms = take_number(request);
    int error = look_up(request, id, &connection);
    if (error || (error = connection_send(connection, offset, data))) return error;

    struct waiter waiter = {.is_satisfied = has_room, .report = report_taken};
    waiter.limit = MIN(connection->sent - offset, data.size);
    if (waiter.limit < data.size) return park_on(connection, request, waiter, wait_ms);
    if (last) shutdown(connection->sink.fd, SHUT_WR);
    return report_taken(&waiter, reply);
}

int disconnect(struct request *request, struct buffer *reply) {
    (void)reply;
    struct connection *connection = find_connection(take_text(request));
    bool reset = take_number(request);
    if (request->malformed) return EPROTO;
    if (connection) connection_close(connection, reset);
    return 0;
}

static bool is_new_caller(const struct connection *connection, const struct waiter *waiter) {
    return connection->state == OPEN && connection->caller > waiter->offsets[0];
}

static bool has_callers(const struct waiter *waiter) {
    for (const struct connection *each = all_connections(); each; each = each->next)
        if (is_new_caller(each, waiter)) return true;
    return false;
}

static int report_callers(const struct waiter *waiter, struct buffer *reply) {
    for (const struct connection *each = all_connections(); each; each = each->next) {
        if (!is_new_caller(each, waiter)) continue;
        put_number(reply, each->caller);
        put_number(reply, each->port);
        put_number(reply, each->known);
    }
    return 0;
}

/* Replies with the open connections of the callers after a number, once there are any. */
int list_callers(struct request *request, struct buffer *reply) {
    (void)reply;
    static unsigned waiters;
    struct waiter waiter = {.is_satisfied = has_callers, .report = report_callers, .holds = &waiters};
    waiter.offsets[0] = take_number(request);
    uint64_t wait_ms = take_number(request);
    return request->malformed ? EPROTO : park(request, waiter, wait_ms);
}

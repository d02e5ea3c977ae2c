#include "connection.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/socket.h>

#include "system.h"

#define MAX_CONNECTIONS 256
#define CALLER_LEASE_MS 120000
#define BUFFER_BYTES MAX_DATA_BYTES /* ours, and each of the socket's, which would otherwise grow */

static struct connection *connections;

struct connection *all_connections(void) { return connections; }

size_t count_connections(bool of_callers) {
    size_t count = 0;
    for (struct connection *each = connections; each; each = each->next)
        count += each->state != CLOSED && (each->caller > 0) == of_callers;
    return count;
}

struct connection *find_connection(const char *id) {
    struct connection *connection = connections;
    while (connection && (connection->state == CLOSED || strcmp(connection->id, id)))
        connection = connection->next;
    if (!connection) return NULL;
    connection->used_ms = awake_ms();
    connection->known = true;
    return connection;
}

static void set_option(int fd, int level, int name, int value) {
    setsockopt(fd, level, name, &value, sizeof value);
}

int open_socket(int family) {
    int fd = socket(family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd < 0) return -1;
    set_option(fd, IPPROTO_TCP, TCP_NODELAY, true);
    set_option(fd, SOL_SOCKET, SO_SNDBUF, BUFFER_BYTES);
    set_option(fd, SOL_SOCKET, SO_RCVBUF, BUFFER_BYTES);
    return fd;
}

union address loopback(int family, uint16_t port) {
    union address address = {.v6 = {.sin6_family = family, .sin6_port = htons(port)}};
    if (family == AF_INET)
        address.v4.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    else
        address.v6.sin6_addr = in6addr_loopback;
    return address;
}

static int start_dialling(struct connection *connection, int family) {
    connection->family = family;
    int fd = connection->sink.fd = open_socket(family);
    if (fd < 0) return errno;
    union address address = loopback(family, connection->port);
    if (connect(fd, &address.any, sizeof address) && errno != EINPROGRESS) return errno;
    watch_for(&connection->sink, EPOLLOUT);
    return 0;
}

/* IPv4's error is the one reported, as a guest may have no IPv6 at all. */
static void dialling_failed(struct connection *connection, int error) {
    watch_close(&connection->sink);
    if (connection->family == AF_INET) {
        connection->error = error;
        if (!start_dialling(connection, AF_INET6)) return;
    }
    connection_close(connection, false);
}

static int start_receiving(struct connection *connection) {
    int source = fcntl(connection->sink.fd, F_DUPFD_CLOEXEC, 0); /* each direction has its own watch */
    if (source < 0) return errno;
    output_open(&connection->received, source, BLOCK_WRITER, BUFFER_BYTES);
    if (!connection->received.ring) {
        watch_close(&connection->received.source);
        return ENOMEM;
    }
    connection->state = OPEN;
    connection->error = 0;
    return 0;
}

static int finish_dialling(struct connection *connection) {
    int fd = connection->sink.fd, error = 0;
    union address ours = {0};
    getsockopt(fd, SOL_SOCKET, SO_ERROR, &error, &(socklen_t){sizeof error});
    if (error) return error;
    /* A socket that happens to be given the very port that it dials connects to itself. */
    getsockname(fd, &ours.any, &(socklen_t){sizeof ours});
    if (ntohs(ours.v4.sin_port) == connection->port) return ECONNREFUSED;
    return start_receiving(connection);
}

static void on_writable(struct watch *sink) {
    struct connection *connection = (struct connection *)sink;
    watch_for(sink, 0);
    int error = connection->state == DIALLING ? finish_dialling(connection) : 0;
    if (!error) return;
    if (enter_service(connection->service)) connection->family = AF_INET6; /* so try no further */
    dialling_failed(connection, error);
    leave_service();
}

static struct connection *add_connection(uint16_t port, uint64_t lease_ms) {
    struct connection *connection = allocate(sizeof *connection);
    *connection = (struct connection){.sink = {.ready = on_writable},
                                      .received = {.source = {.fd = -1}},
                                      .port = port,
                                      .lease_ms = lease_ms,
                                      .used_ms = awake_ms(),
                                      .next = connections};
    return connections = connection;
}

struct connection *dial(const char *id, uint16_t port, uint64_t lease_ms) {
    if (count_connections(false) >= MAX_CONNECTIONS) return NULL;
    struct connection *connection = add_connection(port, lease_ms);
    snprintf(connection->id, sizeof connection->id, "%s", id);
    strcpy(connection->service, service.name);
    int error = start_dialling(connection, AF_INET);
    if (error) dialling_failed(connection, error);
    return connection;
}

void hold_caller(int fd, uint16_t port) {
    static uint64_t callers;
    struct connection *connection = add_connection(port, CALLER_LEASE_MS);
    connection->sink.fd = fd;
    connection->caller = ++callers;
    snprintf(connection->id, sizeof connection->id, "caller-%" PRIu64, connection->caller);
    if (start_receiving(connection)) connection_close(connection, true);
}

int connection_send(struct connection *connection, uint64_t offset, struct bytes data) {
    if (offset > connection->sent) return EPROTO;
    uint64_t known = connection->sent - offset;
    if (known >= data.size) return 0;
    ssize_t count = send(connection->sink.fd, data.data + known, data.size - known, MSG_NOSIGNAL);
    if (count < 0 && errno == ECONNRESET) connection->error = errno; /* a socket says it only once */
    if (count < 0 && errno != EAGAIN) return EPIPE;
    connection->sent += MAX(count, 0);
    if (connection->sent < offset + data.size) watch_for(&connection->sink, EPOLLOUT);
    return 0;
}

void connection_close(struct connection *connection, bool reset) {
    struct linger abruptly = {.l_onoff = true};
    if (reset) setsockopt(connection->sink.fd, SOL_SOCKET, SO_LINGER, &abruptly, sizeof abruptly);
    watch_close(&connection->sink);
    watch_close(&connection->received.source);
    output_release(&connection->received);
    connection->state = CLOSED;
}

void reset_all_connections(void) {
    for (struct connection *connection = connections; connection; connection = connection->next)
        connection_close(connection, true);
}

void reset_callers(uint16_t port) {
    for (struct connection *connection = connections; connection; connection = connection->next)
        if (connection->caller && connection->port == port) connection_close(connection, true);
}

/* Freeing waits until here, because the loop may still hold an event for a closed one. */
uint64_t tend_connections(void) {
    uint64_t now = awake_ms(), next = NEVER;
    for (struct connection **link = &connections, *connection; (connection = *link);) {
        if (connection->waiters) connection->used_ms = now; /* its client is still there */
        uint64_t expiry = connection->used_ms + connection->lease_ms;
        if (!connection->waiters && now >= expiry) connection_close(connection, true);
        if (connection->state == CLOSED && !connection->waiters) {
            *link = connection->next;
            free(connection);
        } else {
            next = MIN(next, expiry);
            link = &connection->next;
        }
    }
    return next;
}

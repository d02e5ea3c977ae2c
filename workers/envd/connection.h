/* A TCP connection to a port on the guest's loopback, held for the host and remembered by id. */
#pragma once

#include "output.h"

#define MAX_CONNECTION_ID 64

struct connection {
    struct watch sink; /* first, so that its callback finds the rest; watched while it is full */
    struct output received;
    uint64_t sent;
    char id[MAX_CONNECTION_ID + 1];
    uint16_t port;
    int family;
    enum { DIALLING, OPEN, CLOSED } state;
    int error; /* why dialling failed, or the reset that a write was told of */
    uint64_t lease_ms, used_ms;
    unsigned waiters; /* requests that point at it */
    struct connection *next;
};

/* Finding it renews its lease. A closed one is not found. */
struct connection *find_connection(const char *id);
/* Tries IPv4, then IPv6. Returns NULL if there are too many connections. */
struct connection *dial(const char *id, uint16_t port, uint64_t lease_ms);
/* Sends what the socket takes of the part of `data` that is new. Returns an error number, or 0. */
int connection_send(struct connection *connection, uint64_t offset, struct bytes data);
/* A reset tells the server that what it has read may not be all. */
void connection_close(struct connection *connection, bool reset);
void reset_all_connections(void);
/* Resets those whose lease has run out, and frees closed ones. Returns when it must next be called. */
uint64_t tend_connections(void);

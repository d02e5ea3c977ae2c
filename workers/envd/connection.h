/* A TCP connection on the guest's loopback, held for the host and remembered by id. The host
 * dialled it, or it is a caller's: a program in the guest dialled one of the listeners. */
#pragma once

#include <netinet/in.h>

#include "output.h"
#include "roots.h"

#define MAX_CONNECTION_ID 64

union address {
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
};

struct connection {
    struct watch sink; /* first, so that its callback finds the rest; watched while it is full */
    struct output received;
    uint64_t sent;
    char id[MAX_CONNECTION_ID + 1];
    char service[MAX_SERVICE_NAME + 1]; /* on whose loopback it was dialled */
    uint16_t port;
    uint64_t caller; /* counts up from 1; 0 if the host dialled */
    bool known;      /* the host has asked about it */
    int family;
    enum { DIALLING, OPEN, CLOSED } state;
    int error; /* why dialling failed, or the reset that a write was told of */
    uint64_t lease_ms, used_ms;
    unsigned waiters; /* requests that point at it */
    struct connection *next;
};

union address loopback(int family, uint16_t port);
int open_socket(int family);

/* The newest. Closed ones are among them. */
struct connection *all_connections(void);
size_t count_connections(bool of_callers);
/* Finding it renews its lease. A closed one is not found. */
struct connection *find_connection(const char *id);
/* Tries IPv4, then IPv6. Returns NULL if there are too many connections. */
struct connection *dial(const char *id, uint16_t port, uint64_t lease_ms);
/* Takes over a socket that was accepted on `port`. Its id is "caller-" and its number. */
void hold_caller(int fd, uint16_t port);
/* Sends what the socket takes of the part of `data` that is new. Returns an error number, or 0. */
int connection_send(struct connection *connection, uint64_t offset, struct bytes data);
/* A reset tells the server that what it has read may not be all. */
void connection_close(struct connection *connection, bool reset);
void reset_all_connections(void);
void reset_callers(uint16_t port);
/* Resets those whose lease has run out, and frees closed ones. Returns when it must next be called. */
uint64_t tend_connections(void);

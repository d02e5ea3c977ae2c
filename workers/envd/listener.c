#include "listener.h"

#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <unistd.h>

#include "connection.h"
#include "system.h"

#define MAX_PORTS 32
#define MAX_CALLERS 64 /* further ones wait in the backlog */

static const int FAMILIES[] = {AF_INET, AF_INET6};

/* They are never freed, because the loop may still hold an event for a closed one. */
static struct listener {
    struct watch socket; /* first, so that its callback finds the rest */
    uint16_t port;       /* 0 if it is not in use */
} listeners[MAX_PORTS][COUNT(FAMILIES)];

static void accept_caller(struct watch *socket) {
    if (count_connections(true) >= MAX_CALLERS) return;
    int fd = accept4(socket->fd, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
    if (fd >= 0) hold_caller(fd, ((struct listener *)socket)->port);
}

/* Among Compose services, it is in the network of the one that commands run in by default. */
static int open_tunnel_socket(int family) {
    int theirs = openat(system_root, "run/netns/default", O_RDONLY | O_CLOEXEC);
    if (theirs < 0) return open_socket(family);
    int ours = openat(system_root, "proc/self/ns/net", O_RDONLY | O_CLOEXEC), fd = -1;
    if (ours >= 0 && !setns(theirs, CLONE_NEWNET)) {
        fd = open_socket(family);
        if (setns(ours, CLONE_NEWNET)) die("setns");
    }
    close(ours);
    close(theirs);
    return fd;
}

static bool open_listener(struct listener *listener, int family, uint16_t port) {
    union address address = loopback(family, port);
    int fd = open_tunnel_socket(family);
    *listener = (struct listener){.socket = {.fd = fd, .ready = accept_caller}};
    setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){true}, sizeof(int));
    if (bind(fd, &address.any, sizeof address) || listen(fd, SOMAXCONN))
        watch_close(&listener->socket);
    else
        listener->port = port;
    return listener->port;
}

static struct listener *find_pair(uint16_t port) {
    for (size_t i = 0; i < MAX_PORTS; i++)
        if (listeners[i][0].port == port) return listeners[i];
    return NULL;
}

static void close_pair(struct listener *pair) {
    reset_callers(pair->port);
    for (size_t i = 0; i < COUNT(FAMILIES); i++) {
        if (pair[i].port) watch_close(&pair[i].socket);
        pair[i].port = 0;
    }
}

/* IPv4 is enough, as a guest may have no IPv6 at all. */
static bool open_pair(uint16_t port) {
    struct listener *pair = find_pair(0);
    if (!pair || !open_listener(&pair[0], FAMILIES[0], port)) return false;
    open_listener(&pair[1], FAMILIES[1], port);
    return true;
}

int listen_on_ports(struct request *request, struct buffer *reply) {
    uint16_t ports[MAX_PORTS];
    uint64_t count = take_number(request);
    if (count > MAX_PORTS) return EPROTO;
    for (size_t i = 0; i < count; i++) ports[i] = take_number(request);
    if (request->malformed) return EPROTO;

    for (size_t i = 0; i < MAX_PORTS; i++) {
        bool wanted = false;
        for (size_t j = 0; j < count; j++) wanted |= ports[j] == listeners[i][0].port;
        if (listeners[i][0].port && !wanted) close_pair(listeners[i]);
    }
    for (size_t i = 0; i < count; i++)
        if (!find_pair(ports[i]) && !open_pair(ports[i])) put_number(reply, ports[i]);
    return 0;
}

void tend_listeners(void) {
    uint32_t events = count_connections(true) < MAX_CALLERS ? EPOLLIN : 0;
    for (size_t i = 0; i < MAX_PORTS; i++)
        for (size_t j = 0; j < COUNT(FAMILIES); j++)
            if (listeners[i][j].port) watch_for(&listeners[i][j].socket, events);
}

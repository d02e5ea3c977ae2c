/* A stand-in for QEMU and its guest, which does as little as lets the node start it.
 *
 * So the node's own rate of starts can be measured where guests are slow. When it first runs, it
 * prints how much CPU its process has used: the node's doing, as that confined it and mapped its
 * memory.
 */
#include <errno.h>
#include <poll.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>

enum { MONITOR_FD = 6, ENVD_FD = 7 };
enum { HELLO = 1, READ_OUTPUT = 4, STAT = 10 };
enum { END = 0xc0, ESCAPE = 0xdb, ESCAPED_END = 0xdc, ESCAPED_ESCAPE = 0xdd };
enum { INCOMING, MONITOR_LISTENER, ENVD_LISTENER, MONITOR, ENVD, WATCHED };

static struct pollfd watched[WATCHED];
static char *memory;

static void serve_command(const char *line) {
    char result[128] = "{}", file[64];
    const char *id = strstr(line, "\"id\": "), *name = strstr(line, "\"filename\": ");
    if (strstr(line, "gpa2hva"))
        snprintf(result, sizeof result, "\"it is %p\"", memory);
    if (strstr(line, "query-chardev"))
        strcpy(result, "[]");
    if (strstr(line, "\"cont\"")) {
        struct timespec used;
        clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &used);
        dprintf(1, "%ld.%09ld\n", used.tv_sec, used.tv_nsec);
    }
    if (name && sscanf(name, "\"filename\": \"%63[^\"]", file) == 1)
        fclose(fopen(file, "w"));
    dprintf(watched[MONITOR].fd, "{\"return\": %s, \"id\": %d}\n", result, id ? atoi(id + 6) : 0);
}

/* Every command succeeds at once, and no file exists. Zeros will do for all else. */
static void serve_request(const uint8_t *request) {
    struct {
        uint64_t id;
        uint32_t size, operation;
    } asked;
    memcpy(&asked, request, sizeof asked);
    struct {
        uint64_t id;
        uint32_t size, error;
        uint64_t fields[18];
    } reply = {asked.id, sizeof reply.fields, asked.operation == STAT ? ENOENT : 0, {0}};
    reply.fields[0] = asked.operation == HELLO || asked.operation == READ_OUTPUT;
    uint8_t frame[2 * sizeof reply + 2] = {END}, *end = frame + 1;
    for (uint8_t *byte = (uint8_t *)&reply; byte < (uint8_t *)(&reply + 1); byte++) {
        if (*byte == END || *byte == ESCAPE)
            *end++ = ESCAPE;
        *end++ = *byte == END ? ESCAPED_END : *byte == ESCAPE ? ESCAPED_ESCAPE : *byte;
    }
    *end++ = END;
    send(watched[ENVD].fd, frame, end - frame, MSG_NOSIGNAL);
}

static void take_monitor_byte(uint8_t byte) {
    static char line[1024];
    static size_t size;
    if (byte == '\n')
        line[size] = 0, size = 0, serve_command(line);
    else if (size < sizeof line - 1)
        line[size++] = byte;
}

static void take_envd_byte(uint8_t byte) {
    static uint8_t header[16], last;
    static size_t size;
    if (byte == END && size == sizeof header)
        serve_request(header);
    if (byte == END)
        size = 0;
    else if (byte != ESCAPE && size < sizeof header)
        header[size++] = last != ESCAPE ? byte : byte == ESCAPED_END ? END : ESCAPE;
    last = byte;
}

static void take_bytes(struct pollfd *from, void (*take)(uint8_t)) {
    uint8_t bytes[4096];
    ssize_t count = read(from->fd, bytes, sizeof bytes);
    if (count <= 0)
        close(from->fd), from->fd = -1;
    for (ssize_t i = 0; i < count; i++)
        take(bytes[i]);
}

int main(int count, char **words) {
    bool is_restore = false;
    size_t size = 0;
    for (int i = 1; i < count; i++) {
        if (!strcmp(words[i], "--version"))
            return puts("a stand-in for QEMU version 99.0") < 0;
        is_restore |= !strcmp(words[i], "-incoming");
        size = strcmp(words[i], "-m") ? size : strtoul(words[i + 1], NULL, 10) << 20;
    }
    memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    for (size_t run = 0; !is_restore && run < RUNS; run++)
        memory[2 * run * getpagesize()] = 1;

    int incoming = socket(AF_UNIX, SOCK_STREAM, 0);
    struct sockaddr_un name = {AF_UNIX, "incoming.sock"};
    if (bind(incoming, (void *)&name, sizeof name) || listen(incoming, 1))
        return 1;
    int first[WATCHED] = {incoming, MONITOR_FD, ENVD_FD, -1, -1};
    for (int i = 0; i < WATCHED; i++)
        watched[i] = (struct pollfd){first[i], POLLIN, 0};
    while (ppoll(watched, WATCHED, NULL, NULL) > 0) {
        if (watched[MONITOR].revents)
            take_bytes(&watched[MONITOR], take_monitor_byte);
        if (watched[ENVD].revents)
            take_bytes(&watched[ENVD], take_envd_byte);
        if (watched[MONITOR_LISTENER].revents)
            watched[MONITOR].fd = accept(MONITOR_FD, NULL, NULL);
        if (watched[ENVD_LISTENER].revents)
            watched[ENVD].fd = accept(ENVD_FD, NULL, NULL);
        if (watched[INCOMING].revents && accept(incoming, NULL, NULL) >= 0)
            dprintf(watched[MONITOR].fd, "{\"data\": {\"status\": \"completed\"}}\n");
    }
    return 1;
}

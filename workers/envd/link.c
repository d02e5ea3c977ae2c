#include "link.h"

#include <fcntl.h>
#include <glob.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <linux/vm_sockets.h>

#include "loop.h"
#include "protocol.h"
#include "system.h"

/* With writes of a whole vsock window, Firecracker 1.12 hangs the connection when the host is slow
 * to read. This much also fits one buffer of the virtqueue. */
#define MAX_WRITE (size_t)(16 << 10)

static void exchange(struct watch *);
static void accept_host(struct watch *);

static struct watch host = {.fd = -1, .ready = exchange};
static struct watch listener = {.fd = -1, .ready = accept_host};
static request_handler *handle;

static char frame[MAX_REQUEST_BYTES];
static size_t frame_size;
static bool escaped;

/* Bounded by the host, which limits the requests that it has in flight. */
static struct buffer outbox;
static size_t sent;

static void flush(void) {
    while (sent < outbox.size) {
        ssize_t count = write(host.fd, outbox.data + sent, MIN(outbox.size - sent, MAX_WRITE));
        if (count <= 0) return;
        sent += count;
    }
    link_forget_replies();
}

static bool has_byte(uint64_t word, unsigned char byte) {
    const uint64_t ones = 0x0101010101010101;
    word ^= byte * ones;
    return (word - ones) & ~word & 0x80 * ones;
}

/* Copies whole words up to the first that needs escaping, and returns how many bytes that was.
 * Going byte by byte is what limits an emulated guest's transfers. */
static size_t copy_plain_words(char *out, const unsigned char *in, size_t size) {
    size_t copied = 0;
    for (uint64_t word; copied + sizeof word <= size; copied += sizeof word) {
        memcpy(&word, in + copied, sizeof word);
        if (has_byte(word, FRAME_END) | has_byte(word, FRAME_ESCAPE)) break;
        memcpy(out + copied, &word, sizeof word);
    }
    return copied;
}

static void queue_escaped(const void *data, size_t size) {
    const unsigned char *in = data;
    char *out = reserve(&outbox, 2 * size);
    for (size_t i = 0; i < size; i++) {
        size_t plain = copy_plain_words(out, in + i, size - i - 1);
        out += plain;
        i += plain;
        if (in[i] == FRAME_END || in[i] == FRAME_ESCAPE) {
            *out++ = (char)FRAME_ESCAPE;
            *out++ = (char)(in[i] == FRAME_END ? ESCAPED_END : ESCAPED_ESCAPE);
        } else {
            *out++ = in[i];
        }
    }
    outbox.size = out - outbox.data;
}

void link_reply(uint64_t id, uint32_t error, const struct buffer *fields) {
    const unsigned char end = FRAME_END;
    struct header header = {.id = id, .size = fields->size, .code = error};
    put_raw(&outbox, &end, 1);
    queue_escaped(&header, sizeof header);
    queue_escaped(fields->data, fields->size);
    put_raw(&outbox, &end, 1);
    flush();
}

void link_forget_replies(void) { outbox.size = sent = 0; }

static void deliver_frame(void) {
    struct header header;
    memcpy(&header, frame, sizeof header);
    if (frame_size == sizeof header + header.size) { /* else it was cut short */
        struct request request = {.id = header.id, .rest = {frame + sizeof header, header.size}};
        handle(header.code, &request);
    }
    frame_size = 0;
    escaped = false;
}

static void unescape(const unsigned char *in, size_t size) {
    for (size_t i = 0; i < size; i++) {
        size_t room = escaped ? 0 : MIN(size - i - 1, sizeof frame - frame_size);
        size_t plain = copy_plain_words(frame + frame_size, in + i, room);
        frame_size += plain;
        i += plain;
        if (in[i] == FRAME_END) {
            deliver_frame();
        } else if (in[i] == FRAME_ESCAPE) {
            escaped = true;
        } else if (frame_size < sizeof frame) {
            frame[frame_size++] = !escaped ? in[i] : in[i] == ESCAPED_END ? FRAME_END : FRAME_ESCAPE;
            escaped = false;
        }
    }
}

static void exchange(struct watch *watch) {
    static unsigned char incoming[64 << 10];
    ssize_t count;
    while ((count = read(watch->fd, incoming, sizeof incoming)) > 0) unescape(incoming, count);
    flush();
}

/* Edge-triggered, because a link that the host has left reports a hang-up for ever. */
static void use_connection(int fd) {
    watch_close(&host);
    host.fd = fd;
    watch_for(&host, EPOLLIN | EPOLLOUT | EPOLLET);
}

static void accept_host(struct watch *watch) {
    int fd = accept4(watch->fd, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
    if (fd >= 0) use_connection(fd);
}

static void listen_on_vsock(void) {
    struct sockaddr_vm address = {
        .svm_family = AF_VSOCK, .svm_cid = VMADDR_CID_ANY, .svm_port = VSOCK_PORT};
    listener.fd = socket(AF_VSOCK, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (bind(listener.fd, (struct sockaddr *)&address, sizeof address) || listen(listener.fd, 8))
        die("vsock");
    watch_for(&listener, EPOLLIN);
}

/* The port appears a moment after its driver has loaded. */
static void open_serial_port(void) {
    for (int tries = 0; tries < 3000; tries++, usleep(10000)) {
        glob_t ports;
        if (glob("/dev/vport*p1", 0, NULL, &ports)) continue;
        int fd = open(ports.gl_pathv[0], O_RDWR | O_NONBLOCK | O_CLOEXEC);
        globfree(&ports);
        if (fd < 0) continue;
        use_connection(fd);
        return;
    }
    die("virtio-serial port");
}

void link_start(const char *transport, request_handler *handler) {
    handle = handler;
    if (!strcmp(transport, "vsock"))
        listen_on_vsock();
    else
        open_serial_port();
}

/* What must differ after every restore: the time, the kernel's randomness and the hostname. */
#include <errno.h>
#include <fcntl.h>
#include <linux/random.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <time.h>
#include <unistd.h>

#include "connection.h"
#include "hosts.h"
#include "listener.h"
#include "requests.h"
#include "system.h"

#define SEED_BYTES 32

/* Writing to the device would mix the seed in, but not make the generator use it at once. */
static int reseed(const char *seed) {
    struct {
        int bits, size;
        char seed[SEED_BYTES];
    } entropy = {.bits = 8 * SEED_BYTES, .size = SEED_BYTES};
    memcpy(entropy.seed, seed, SEED_BYTES);

    static int device = -1; /* kept open: the guest may delete the file */
    if (device < 0) device = open("/dev/urandom", O_WRONLY | O_CLOEXEC);
    return ioctl(device, RNDADDENTROPY, &entropy) || ioctl(device, RNDRESEEDCRNG) ? errno : 0;
}

/* Clients may still hold the pids of processes that a rollback or a reboot did away with. */
static void number_processes_after(uint64_t pid) {
    char text[24];
    snprintf(text, sizeof text, "%u", (unsigned)pid);
    write_text(AT_FDCWD, "/proc/sys/kernel/ns_last_pid", text);
}

int identify(struct request *request, struct buffer *reply) {
    uint64_t time_ns = take_number(request);
    struct bytes seed = take_bytes(request);
    const char *hostname = take_text(request); /* empty keeps the one it has */
    uint64_t last_pid = request->rest.size ? take_number(request) : 0; /* 0 keeps it */
    if (request->malformed || seed.size != SEED_BYTES) return EPROTO;
    if (*hostname) reset_all_connections(); /* a new sandbox: their clients are its parent's */
    if (request->rest.size) listen_on_ports(request, reply);
    if (last_pid) number_processes_after(last_pid);

    struct timespec now = {.tv_sec = time_ns / 1000000000, .tv_nsec = time_ns % 1000000000};
    if (clock_settime(CLOCK_REALTIME, &now)) return errno;
    if (*hostname && sethostname(hostname, strlen(hostname))) return errno;
    if (*hostname) name_host(hostname);
    return reseed(seed.data);
}

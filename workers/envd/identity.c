/* What must differ after every restore: the time, the kernel's randomness and the hostname. */
#include <errno.h>
#include <fcntl.h>
#include <linux/random.h>
#include <string.h>
#include <sys/ioctl.h>
#include <time.h>
#include <unistd.h>

#include "connection.h"
#include "requests.h"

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

int identify(struct request *request, struct buffer *reply) {
    (void)reply;
    uint64_t time_ns = take_number(request);
    struct bytes seed = take_bytes(request);
    const char *hostname = take_text(request); /* empty keeps the one it has */
    if (request->malformed || seed.size != SEED_BYTES) return EPROTO;
    if (*hostname) reset_all_connections(); /* a new sandbox: their clients are its parent's */

    struct timespec now = {.tv_sec = time_ns / 1000000000, .tv_nsec = time_ns % 1000000000};
    if (clock_settime(CLOCK_REALTIME, &now)) return errno;
    if (*hostname && sethostname(hostname, strlen(hostname))) return errno;
    return reseed(seed.data);
}

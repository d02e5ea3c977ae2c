/* What the guest itself makes of its processors, memory and disk. */
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "requests.h"
#include "system.h"

static int put_ticks(struct buffer *reply) {
    enum { IDLE = 3, WAITING = 4, KINDS = 8 }; /* the first line of /proc/stat */
    FILE *file = fopen("/proc/stat", "re");
    if (!file) return errno;
    unsigned long long ticks, busy = 0, all = 0;
    for (int kind = 0; kind < KINDS && fscanf(file, kind ? "%llu" : "cpu %llu", &ticks) == 1; kind++) {
        all += ticks;
        if (kind != IDLE && kind != WAITING) busy += ticks;
    }
    fclose(file);
    put_number(reply, busy);
    put_number(reply, all);
    return 0;
}

int measure(struct request *request, struct buffer *reply) {
    (void)request;
    static const char *const memory[] = {"MemTotal:", "MemAvailable:", "\nCached:"};
    struct statvfs disk;
    if (statvfs("/", &disk)) return errno;
    put_number(reply, sysconf(_SC_NPROCESSORS_ONLN));
    for (size_t i = 0; i < COUNT(memory); i++)
        put_number(reply, read_counter(AT_FDCWD, "/proc/meminfo", memory[i]) << 10);
    put_number(reply, disk.f_blocks * disk.f_frsize);
    put_number(reply, disk.f_bfree * disk.f_frsize);
    return put_ticks(reply);
}

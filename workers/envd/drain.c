#include "drain.h"

#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#include "system.h"

#define DRAIN_MS 2000 /* as under Docker */
#define LONGEST_FILTER_MS 10000
#define LOOK_MS 250
/* A stream that was written to this lately is taken to have had more to come. */
#define QUIET_MS 1000

/* Its stdin is a pipe that nobody writes to any more, and that it has not read to the end. */
static bool is_filtering(pid_t pid, ino_t except) {
    char path[32];
    struct stat input;
    snprintf(path, sizeof path, "/proc/%d/fd/0", pid);
    if (stat(path, &input) || !S_ISFIFO(input.st_mode) || input.st_ino == except) return false;
    struct pollfd pipe = {.fd = open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC), .events = POLLIN};
    if (pipe.fd < 0) return false;
    poll(&pipe, 1, 0);
    close(pipe.fd);
    return pipe.revents == (POLLIN | POLLHUP);
}

static bool has_filter(int cgroup, ino_t except) {
    FILE *processes = fdopen(openat(cgroup, "cgroup.procs", O_RDONLY | O_CLOEXEC), "r");
    if (!processes) return false;
    bool found = false;
    for (pid_t pid; !found && fscanf(processes, "%d", &pid) == 1;) found = is_filtering(pid, except);
    fclose(processes);
    return found;
}

void drain_begin(struct drain *drain, const struct output outputs[2], int input) {
    uint64_t now = awake_ms();
    struct stat given;
    *drain = (struct drain){.began_ms = now,
                            .ends_ms = now + DRAIN_MS,
                            .next_look_ms = now + LOOK_MS,
                            .written = outputs[0].total + outputs[1].total,
                            .input = fstat(input, &given) ? 0 : given.st_ino};
}

/* A slow reader costs no output, unless so much comes that it cannot be what was left in pipes. */
static bool awaits_reader(const struct drain *drain, const struct output outputs[2]) {
    if (outputs[0].total + outputs[1].total - drain->written > 2 * LARGEST_PIPE) return false;
    return output_is_blocked(&outputs[0]) || output_is_blocked(&outputs[1]);
}

uint64_t drain_tend(struct drain *drain, struct output outputs[2], int cgroup) {
    if (drain->ends_ms == NEVER || (outputs[0].complete && outputs[1].complete)) return NEVER;
    uint64_t now = awake_ms();
    if (awaits_reader(drain, outputs)) {
        drain->began_ms = now;
        drain->ends_ms = now + DRAIN_MS;
    } else if (now >= drain->next_look_ms) {
        drain->next_look_ms = now + LOOK_MS;
        drain->filtering = has_filter(cgroup, drain->input);
        if (drain->filtering) drain->ends_ms = MIN(now + DRAIN_MS, drain->began_ms + LONGEST_FILTER_MS);
    }
    if (now < drain->ends_ms) return MIN(drain->ends_ms, MAX(drain->next_look_ms, now + LOOK_MS));

    drain->ends_ms = NEVER;
    for (int i = 0; i < 2; i++) {
        if (outputs[i].complete) continue;
        outputs[i].cut = drain->filtering || (outputs[i].total && now - outputs[i].written_ms < QUIET_MS);
        output_finish(&outputs[i]);
    }
    return NEVER;
}

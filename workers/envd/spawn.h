/* Starting one process in a cgroup. */
#pragma once

#include <sys/ioctl.h>
#include <sys/types.h>

#include "fields.h"
#include "protocol.h"

struct recipe {
    char **argv, **env;
    const char *user;
    const char *cwd; /* relative to the user's home; empty means the home itself */
    enum input_kind input_kind;
    struct bytes given_input;
    struct winsize terminal_size;
};

/* Returns an error number, or 0 with our ends of stdin, stdout and stderr in `ours` (-1 for none).
 * A program that cannot be run exits with 126 or 127, as it would under a shell. */
int spawn(const struct recipe *recipe, int cgroup, pid_t *pid, int ours[3]);

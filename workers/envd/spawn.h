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

struct spawned {
    pid_t pid;
    pid_t session_leader; /* of its terminal, or 0. It does nothing until it is killed */
    int streams[3];       /* our ends of stdin, stdout and stderr; -1 for none */
};

/* Returns an error number, or 0.
 * A program that cannot be run exits with 126 or 127, as it would under a shell. */
int spawn(const struct recipe *recipe, int cgroup, struct spawned *spawned);

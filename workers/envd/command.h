/* The life of a command: its process tree, its timeout, and its result, remembered by id. */
#pragma once

#include "output.h"
#include "spawn.h"

#define MAX_COMMAND_ID 64

struct command {
    char id[MAX_COMMAND_ID + 1];
    pid_t pid;
    int cgroup; /* -1 once its last process has gone */
    struct watch input;
    struct output outputs[2];
    uint64_t started_ms, deadline_ms, finished_ms;
    int wait_status;
    bool terminal, reaped, tree_killed, finished, timed_out, oom_killed;
    bool collected;   /* the host has read all of its output */
    unsigned waiters; /* requests that point at it */
    struct command *older, *next_live;
};

void commands_start(void);
struct command *find_command(const char *id);
/* Returns an error number, or 0. A timeout of 0 is none. */
int start_command(const char *id, const struct recipe *recipe, uint64_t timeout_ms,
                  enum overflow overflow, size_t output_capacity);
void kill_command(struct command *command);
/* Enforces timeouts and notices endings. Returns when it must next be called. */
uint64_t tend_commands(void);

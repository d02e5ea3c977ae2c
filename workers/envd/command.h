/* The life of a command: its process tree, its timeout, and its result, remembered by id. */
#pragma once

#include "drain.h"
#include "roots.h"
#include "spawn.h"

#define MAX_COMMAND_ID 64

struct terms {
    uint64_t timeout_ms; /* 0 is none */
    enum overflow overflow;
    size_t output_capacity;
    uint64_t patience_ms; /* how long after the last read BLOCK_WRITER blocks; 0 is for ever */
    struct bytes note;    /* the host's, kept for it while the command runs */
};

struct command {
    uint64_t serial; /* counts up from 1 */
    struct buffer note;
    char id[MAX_COMMAND_ID + 1];
    pid_t pid; /* in a shell: the shell's, or 0 until its turn comes */
    pid_t session_leader; /* of its terminal, or 0 */
    int cgroup; /* -1 once its last process has gone */
    char cgroup_path[MAX_SERVICE_NAME + MAX_COMMAND_ID + sizeof "/container/"];
    uint64_t earlier_oom_kills;
    struct watch input;
    struct output outputs[2];
    struct drain drain;
    uint64_t started_ms, deadline_ms, finished_ms;
    uint64_t patience_ms, read_ms;
    int wait_status;
    int refusal;      /* the error for which its shell never ran it */
    bool in_shell;    /* shell.c begins it, kills it and says when it has ended */
    bool terminal, reaped, tree_killed, finished, drained, timed_out, oom_killed;
    bool impatient;   /* it is dropping output only until the next read */
    bool collected;   /* the host has read all of its output */
    unsigned waiters; /* requests that point at it */
    struct command *older, *next_live;
};

void commands_start(void);
struct command *find_command(const char *id);
/* The newest of those that still have a process, or output to come. */
struct command *live_commands(void);
/* Returns an error number, or 0. */
int start_command(const char *id, const struct recipe *recipe, const struct terms *terms);
struct command *add_shell_command(const char *id, const struct terms *terms);
/* Its output is being read, so it waits for the reader again if it had lost patience. */
void note_reader(struct command *command);
/* It has finished, and no more of its output will be kept unless some is read first. */
bool has_result(const struct command *command);
void kill_command(struct command *command);
/* Kills those whose time is up. */
void expire_commands(void);
/* Notices endings. Returns when it must next be called. */
uint64_t tend_commands(void);

/* A shell that runs one command after another. Each has its own streams, timeout and result.
 *
 * The shell is a command whose stdin is a pipe, and it has a folder:
 *
 *     script, stdin     files, made anew for each command
 *     stdout, stderr    named pipes, likewise
 *     status            a named pipe, on which the shell answers "NUMBER STATUS\n"
 *
 * So a command's end is never looked for in its output. The host chooses the shell's words. */
#pragma once

#include "command.h"

struct shell;

struct dialect {
    const char *run;    /* a line that runs the script on those streams */
    const char *report; /* with a number after it, a line that asks for the status */
};

/* One that has ended is not found. */
struct shell *find_shell(const char *id);
/* Returns an error number, or 0. */
int open_shell(struct command *process, const char *user, const char *folder, struct dialect dialect);
/* The command waits for those before it. Returns an error number, or 0. */
int queue_in_shell(struct shell *shell, const char *id, struct bytes script, struct bytes input,
                   const struct terms *terms);
/* Starts, interrupts and ends their commands. Returns when it must next be called. */
uint64_t tend_shells(void);

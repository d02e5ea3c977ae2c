/* Requests about shells. A command in one is read, and killed, as any other is. */
#include <errno.h>
#include <string.h>

#include "requests.h"
#include "shell.h"

static int explain_absence(const char *id) {
    return find_command(id) ? ERROR_SHELL_ENDED : ERROR_NO_COMMAND;
}

int check_shell(struct request *request, struct buffer *reply) {
    (void)reply;
    const char *id = take_text(request);
    return request->malformed ? EPROTO : find_shell(id) ? 0 : explain_absence(id);
}

/* Makes a shell of a command that was spawned with a pipe for its input. */
int adopt_shell(struct request *request, struct buffer *reply) {
    (void)reply;
    const char *id = take_text(request), *user = take_text(request), *folder = take_text(request);
    struct dialect dialect;
    dialect.run = take_text(request);
    dialect.report = take_text(request);
    if (request->malformed) return EPROTO;
    if (find_shell(id)) return 0;
    struct command *process = find_command(id);
    if (!process || process->reaped || process->tree_killed) return explain_absence(id);
    return open_shell(process, user, folder, dialect);
}

int run_in_shell(struct request *request, struct buffer *reply) {
    (void)reply;
    const char *shell_id = take_text(request), *id = take_text(request);
    struct bytes script = take_bytes(request), input = take_bytes(request);
    struct terms terms = {.overflow = KEEP_FIRST};
    terms.timeout_ms = take_number(request);
    terms.output_capacity = take_number(request);
    if (request->malformed || strlen(id) > MAX_COMMAND_ID || !terms.output_capacity) return EPROTO;
    if (find_command(id)) return 0; /* a command runs at most once */
    struct shell *shell = find_shell(shell_id);
    return shell ? queue_in_shell(shell, id, script, input, &terms) : explain_absence(shell_id);
}

/* Requests about commands. */
#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <unistd.h>

#include "command.h"
#include "requests.h"
#include "system.h"
#include "waiting.h"

static struct winsize take_terminal_size(struct request *request) {
    unsigned short rows = take_number(request), columns = take_number(request);
    return (struct winsize){.ws_row = rows, .ws_col = columns};
}

/* Call it after taking the other fields: it also checks that they were all there. */
static int look_up(const struct request *request, const char *id, struct command **command) {
    if (request->malformed) return EPROTO;
    return (*command = find_command(id)) ? 0 : ERROR_NO_COMMAND;
}

int spawn_command(struct request *request, struct buffer *reply) {
    struct recipe recipe;
    const char *id = take_text(request);
    recipe.argv = take_texts(request);
    recipe.env = take_texts(request);
    recipe.user = take_text(request);
    recipe.cwd = take_text(request);
    recipe.input_kind = take_number(request);
    recipe.given_input = take_bytes(request);
    recipe.terminal_size = take_terminal_size(request);
    struct terms terms = {0};
    terms.timeout_ms = take_number(request);
    terms.overflow = take_number(request);
    terms.output_capacity = take_number(request);
    terms.patience_ms = take_number(request);
    terms.note = take_bytes(request);

    int error = 0;
    if (request->malformed || strlen(id) > MAX_COMMAND_ID || !recipe.argv[0] || !terms.output_capacity)
        error = EPROTO;
    else if (!find_command(id)) /* a command runs at most once */
        error = start_command(id, &recipe, &terms);
    if (!error) put_number(reply, find_command(id)->pid);
    free(recipe.argv);
    free(recipe.env);
    return error;
}

static int park_on(struct command *command, const struct request *request, struct waiter waiter,
                   uint64_t wait_ms) {
    waiter.subject = command;
    waiter.holds = &command->waiters;
    return park(request, waiter, wait_ms);
}

static bool has_news(const struct waiter *waiter) {
    const struct command *command = waiter->subject;
    for (int i = 0; waiter->kind == FOR_OUTPUT && i < 2; i++)
        if (output_end(&command->outputs[i]) > waiter->offsets[i]) return true;
    return has_result(command);
}

static int report_output(const struct waiter *waiter, struct buffer *reply) {
    struct command *command = waiter->subject;
    if (command->refusal) return command->refusal;
    if (waiter->kind == FOR_OUTPUT) note_reader(command);
    put_number(reply, has_result(command));
    put_number(reply, command->reaped ? command->wait_status : SIGKILL);
    put_number(reply, command->timed_out);
    put_number(reply, command->oom_killed);
    put_number(reply, command->finished ? command->finished_ms - command->started_ms : 0);
    bool all_read = command->finished;
    for (int i = 0; i < 2; i++) {
        const struct output *output = &command->outputs[i];
        output_read(output, waiter->offsets[i], waiter->limit, reply);
        all_read &= output->complete && waiter->offsets[i] + waiter->limit >= output_end(output);
    }
    put_number(reply, command->outputs[0].left_open || command->outputs[1].left_open);
    for (int i = 0; i < 2; i++) put_number(reply, command->outputs[i].cut);
    command->collected |= all_read;
    return 0;
}

int read_output(struct request *request, struct buffer *reply) {
    (void)reply;
    struct command *command;
    struct waiter waiter = {.is_satisfied = has_news, .report = report_output};
    const char *id = take_text(request);
    for (int i = 0; i < 2; i++) waiter.offsets[i] = take_number(request);
    size_t limit = take_number(request);
    uint64_t wait_ms = take_number(request);
    waiter.kind = take_number(request);
    waiter.limit = MIN(limit, MAX_DATA_BYTES);
    int error = look_up(request, id, &command);
    if (error) return error;
    if (waiter.kind != FOR_EXIT) note_reader(command);
    for (int i = 0; i < 2; i++) {
        struct output *output = &command->outputs[i];
        if (waiter.kind == FOR_OUTPUT) output_acknowledge(output, waiter.offsets[i]);
        if (waiter.kind == FOR_EXIT_DRAINING) output_stop_blocking(output);
    }
    return park_on(command, request, waiter, wait_ms);
}

static bool has_input_room(const struct waiter *waiter) {
    const struct command *command = waiter->subject;
    return !command->input.events;
}

int await_input(struct request *request, struct buffer *reply) {
    (void)reply;
    struct command *command;
    const char *id = take_text(request);
    uint64_t wait_ms = take_number(request);
    int error = look_up(request, id, &command);
    if (error) return error;
    watch_for(&command->input, EPOLLOUT);
    return park_on(command, request, (struct waiter){.is_satisfied = has_input_room}, wait_ms);
}

int write_input(struct request *request, struct buffer *reply) {
    struct command *command;
    const char *id = take_text(request);
    struct bytes data = take_bytes(request);
    int error = look_up(request, id, &command);
    if (error) return error;
    ssize_t written = write(command->input.fd, data.data, data.size);
    if (written < 0 && errno != EAGAIN) return EPIPE;
    put_number(reply, MAX(written, 0));
    return 0;
}

int close_input(struct request *request, struct buffer *reply) {
    (void)reply;
    struct command *command;
    int error = look_up(request, take_text(request), &command);
    if (!error) watch_close(&command->input);
    return error;
}

int signal_command(struct request *request, struct buffer *reply) {
    (void)reply;
    struct command *command;
    const char *id = take_text(request);
    int number = take_number(request);
    int error = look_up(request, id, &command);
    if (error) return error;
    if (number == SIGKILL || command->in_shell)
        kill_command(command);
    else if (!command->reaped && kill(-command->pid, number)) /* it may not lead its group yet */
        kill(command->pid, number);
    return 0;
}

int resize_terminal(struct request *request, struct buffer *reply) {
    (void)reply;
    struct command *command;
    const char *id = take_text(request);
    struct winsize size = take_terminal_size(request);
    int error = look_up(request, id, &command);
    if (error) return error;
    if (!command->terminal) return ENOTTY;
    ioctl(command->outputs[0].source.fd, TIOCSWINSZ, &size); /* closed once it has ended */
    return 0;
}

/* Replies with a page of the running commands before a serial, newest first. A pid of 0 is any. */
int list_commands(struct request *request, struct buffer *reply) {
    uint64_t before = take_number(request), pid = take_number(request);
    if (request->malformed) return EPROTO;
    struct command *command = live_commands();
    for (; command && reply->size < PAGE_BYTES; command = command->next_live) {
        if (command->finished || command->in_shell || command->serial >= before) continue;
        if (pid && pid != (uint64_t)command->pid) continue;
        put_number(reply, command->serial);
        put_text(reply, command->id);
        put_number(reply, command->pid);
        put_number(reply, command->terminal);
        for (int i = 0; i < 2; i++) put_number(reply, command->outputs[i].acknowledged);
        put_bytes(reply, command->note.data, command->note.size);
    }
    return 0;
}

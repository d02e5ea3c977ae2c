#include "command.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/signalfd.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "system.h"

#define REMEMBERED_COMMANDS 4096
/* Finished commands keep this much output between them. Beyond it the oldest lose theirs, once the
 * host has read it or has had time to. */
#define REMEMBERED_OUTPUT (8 << 20)
#define COLLECTION_TIME_MS 60000
/* A killed process that is stuck in the kernel must not hold up the result for ever. */
#define DYING_TIME_MS 5000

static struct command *newest;
static struct command *live; /* those that still have a process, or output to come */
static bool children_changed;

static void reap(struct watch *signals) {
    struct signalfd_siginfo info;
    while (read(signals->fd, &info, sizeof info) > 0) {}
    int status;
    for (pid_t pid; (pid = waitpid(-1, &status, WNOHANG)) > 0;) {
        children_changed = true;
        for (struct command *command = live; command; command = command->next_live) {
            if (command->session_leader == pid) command->session_leader = 0;
            if (command->reaped || command->in_shell || command->pid != pid) continue;
            command->reaped = true;
            command->wait_status = status;
        }
    }
}

void commands_start(void) {
    static struct watch signals = {.ready = reap};
    sigset_t blocked;
    sigemptyset(&blocked);
    sigaddset(&blocked, SIGCHLD);
    sigaddset(&blocked, SIGPIPE);
    sigprocmask(SIG_BLOCK, &blocked, NULL);
    signals.fd = signalfd(-1, &blocked, SFD_NONBLOCK | SFD_CLOEXEC);
    if (signals.fd < 0) die("signalfd");
    watch_for(&signals, EPOLLIN);
}

struct command *find_command(const char *id) {
    struct command *command = newest;
    while (command && strcmp(command->id, id)) command = command->older;
    return command;
}

struct command *live_commands(void) { return live; }

/* In a service it shares that one's limits, and its count of kills. */
static uint64_t count_oom_kills(const struct command *command) {
    const char *events = strchr(command->cgroup_path, '/') ? "../memory.events" : "memory.events";
    return read_counter(command->cgroup, events, "oom_kill ");
}

static void make_cgroup(struct command *command) {
    char *path = command->cgroup_path;
    if (service.pid) path += sprintf(path, "%s/container/", service.name);
    strcpy(path, command->id);
    mkdirat(cgroups, command->cgroup_path, 0755);
    command->cgroup = openat(cgroups, command->cgroup_path, O_DIRECTORY | O_CLOEXEC);
    if (service.pid && command->cgroup >= 0) command->earlier_oom_kills = count_oom_kills(command);
}

static void remove_cgroup(struct command *command) {
    if (command->cgroup < 0) return;
    if (unlinkat(cgroups, command->cgroup_path, AT_REMOVEDIR)) { /* a shell's has others inside it */
        remove_empty_folders(command->cgroup);
        unlinkat(cgroups, command->cgroup_path, AT_REMOVEDIR);
    }
    close(command->cgroup);
    command->cgroup = -1;
}

static void stop_watching(struct watch *input) { watch_for(input, 0); }

static void remember(struct command *command, const struct terms *terms) {
    static uint64_t serial;
    command->serial = ++serial;
    put_raw(&command->note, terms->note.data, terms->note.size);
    command->started_ms = command->read_ms = awake_ms();
    command->deadline_ms = terms->timeout_ms ? command->started_ms + terms->timeout_ms : NEVER;
    command->patience_ms = terms->patience_ms;
    command->older = newest;
    command->next_live = live;
    newest = live = command;
}

int start_command(const char *id, const struct recipe *recipe, const struct terms *terms) {
    struct command *command = allocate(sizeof *command);
    snprintf(command->id, sizeof command->id, "%s", id);
    make_cgroup(command);

    struct spawned spawned;
    int error = command->cgroup < 0 ? errno : spawn(recipe, command->cgroup, &spawned);
    if (error) {
        remove_cgroup(command);
        free(command);
        return error;
    }
    const int *streams = spawned.streams;
    command->pid = spawned.pid;
    command->session_leader = spawned.session_leader;
    command->terminal = recipe->input_kind == INPUT_TERMINAL;
    command->input = (struct watch){.fd = streams[0], .ready = stop_watching};
    if (streams[0] >= 0) fcntl(streams[0], F_SETFL, O_NONBLOCK);
    for (int i = 0; i < 2; i++)
        output_open(&command->outputs[i], streams[i + 1], terms->overflow, terms->output_capacity);
    remember(command, terms);
    return 0;
}

struct command *add_shell_command(const char *id, const struct terms *terms) {
    struct command *command = allocate(sizeof *command);
    *command = (struct command){.in_shell = true, .cgroup = -1, .input = {.fd = -1}};
    snprintf(command->id, sizeof command->id, "%s", id);
    for (int i = 0; i < 2; i++)
        output_open(&command->outputs[i], -1, terms->overflow, terms->output_capacity);
    remember(command, terms);
    return command;
}

void note_reader(struct command *command) {
    command->read_ms = awake_ms();
    for (int i = 0; command->impatient && i < 2; i++) output_resume_blocking(&command->outputs[i]);
    command->impatient = false;
}

/* Returns when it must next be called. */
static uint64_t check_patience(struct command *command, uint64_t now) {
    if (!command->patience_ms || command->outputs[0].overflow != BLOCK_WRITER) return NEVER;
    if (now < command->read_ms + command->patience_ms) return command->read_ms + command->patience_ms;
    command->impatient = true;
    for (int i = 0; i < 2; i++) output_stop_blocking(&command->outputs[i]);
    return NEVER;
}

bool has_result(const struct command *command) {
    for (int i = 0; i < 2; i++)
        if (!command->outputs[i].complete && !output_is_blocked(&command->outputs[i])) return false;
    return command->finished;
}

void kill_command(struct command *command) {
    if (command->tree_killed) return;
    command->tree_killed = true;
    command->deadline_ms = command->in_shell ? NEVER : awake_ms() + DYING_TIME_MS;
    if (command->in_shell) return;
    if (command->cgroup >= 0) write_text(command->cgroup, "cgroup.kill", "1");
    if (!command->reaped) kill(command->pid, SIGKILL); /* it may have left its cgroup */
}

void expire_commands(void) {
    uint64_t now = awake_ms();
    for (struct command *command = live; command; command = command->next_live) {
        if (command->reaped || command->tree_killed || now < command->deadline_ms) continue;
        command->timed_out = true;
        kill_command(command);
    }
}

/* Closing its streams would kill them. One in a shell has no cgroup to tell by. */
static bool has_writers(const struct command *command) {
    if (!command->in_shell) return command->cgroup >= 0;
    return command->outputs[0].source.fd >= 0 || command->outputs[1].source.fd >= 0;
}

static void forget_old_commands(void) {
    size_t count = 0, held = 0;
    uint64_t now = awake_ms();
    for (struct command **link = &newest, *command; (command = *link);) {
        bool unused = command->drained && !has_writers(command) && !command->waiters;
        bool forget = unused && ++count > REMEMBERED_COMMANDS;
        bool served = command->collected || now - command->finished_ms > COLLECTION_TIME_MS;
        for (int i = 0; command->finished && i < 2; i++) {
            held += output_held(&command->outputs[i]);
            if (forget || (served && held > REMEMBERED_OUTPUT)) output_release(&command->outputs[i]);
            if (forget) watch_close(&command->outputs[i].source);
        }
        if (forget) {
            *link = command->older;
            free(command);
        } else {
            link = &command->older;
        }
    }
}

static void finish(struct command *command) {
    command->finished = true;
    command->finished_ms = awake_ms();
    command->oom_killed |= count_oom_kills(command) > command->earlier_oom_kills;
    free(command->note.data);
    command->note = (struct buffer){0};
    drain_begin(&command->drain, command->outputs, command->input.fd);
    watch_close(&command->input);
}

/* Its leader's exit hangs up on whatever is left in a terminal's foreground. */
static void note_drained(struct command *command) {
    command->drained = true;
    if (command->session_leader) kill(command->session_leader, SIGKILL);
}

static bool has_processes(const struct command *command) {
    return read_counter(command->cgroup, "cgroup.events", "populated ");
}

/* A command ends with its first process, unless it was killed: then with its last. */
static bool has_ended(const struct command *command, uint64_t now) {
    if (!command->tree_killed) return command->reaped;
    return now >= command->deadline_ms || (command->reaped && !has_processes(command));
}

uint64_t tend_commands(void) {
    uint64_t now = awake_ms(), next = NEVER;
    bool any_finished = false;
    for (struct command **link = &live, *command; (command = *link);) {
        if (!command->finished && has_ended(command, now)) {
            finish(command);
            any_finished = true;
        }
        uint64_t next_check = check_patience(command, now);
        next = MIN(next, next_check);
        /* Even with no timeout: its duration is measured on a clock that needs its ticks. */
        if (!command->finished) next = MIN(next, MIN(command->deadline_ms, NEVER - 1));

        if (command->finished && !command->drained) {
            uint64_t next_look = drain_tend(&command->drain, command->outputs, command->cgroup);
            next = MIN(next, next_look);
            if (command->outputs[0].complete && command->outputs[1].complete) {
                note_drained(command);
                any_finished = true;
            }
        }
        if (command->drained && (children_changed || any_finished) && !has_processes(command)) {
            remove_cgroup(command);
            *link = command->next_live;
        } else {
            link = &command->next_live;
        }
    }
    children_changed = false;
    if (any_finished) forget_old_commands();
    return next;
}

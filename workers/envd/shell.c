#include "shell.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/stat.h>
#include <unistd.h>

#include "account.h"
#include "requests.h"
#include "system.h"

#define MAX_QUEUED 64
/* The wait after each interrupt doubles, so a shell that heeds none is killed after 12.6 s. */
#define FIRST_INTERRUPT_MS 200
#define MAX_INTERRUPTS 6

static const char *const STREAMS[] = {"stdout", "stderr"};

struct turn {
    struct command *command;
    struct buffer script, input;
    int writers[2]; /* so that its streams do not end before it does */
    unsigned interrupts;
    uint64_t interrupt_ms, oom_kills;
    struct turn *next;
};

struct shell {
    struct watch status; /* first, so that its callback finds the rest */
    struct command *process;
    char *path, *run, *report;
    int folder;
    uid_t uid;
    gid_t gid;
    uint64_t question; /* only the answer to the latest counts */
    unsigned cgroup;   /* it is in the one of this number, inside its command's */
    struct turn *turns; /* only the first may have begun */
    struct shell *next;
};

static struct shell *shells;

struct shell *find_shell(const char *id) {
    struct shell *shell = shells;
    while (shell && strcmp(shell->process->id, id)) shell = shell->next;
    return shell && !shell->process->reaped && !shell->process->tree_killed ? shell : NULL;
}

static const char *cgroup_file(unsigned cgroup, const char *name) {
    static char path[64];
    snprintf(path, sizeof path, "%u/%s", cgroup, name);
    return path;
}

static bool is_alone(const struct shell *shell) {
    char pids[32] = "";
    read_text(shell->process->cgroup, cgroup_file(shell->cgroup, "cgroup.procs"), pids, sizeof pids);
    return *pids && !pids[strcspn(pids, "\n") + 1];
}

/* The shell moves to a new cgroup, which parts what it starts next from what it has started.
 * A move waits for an RCU grace period, so it is made only if there is something to leave. */
static bool leave_children(struct shell *shell) {
    if (is_alone(shell)) return false;
    char pid[16];
    snprintf(pid, sizeof pid, "%d", shell->process->pid);
    remove_empty_folders(shell->process->cgroup);
    mkdirat(shell->process->cgroup, cgroup_file(++shell->cgroup, ""), 0755);
    return write_text(shell->process->cgroup, cgroup_file(shell->cgroup, "cgroup.procs"), pid);
}

static void kill_children(struct shell *shell) {
    unsigned left = shell->cgroup;
    if (leave_children(shell)) write_text(shell->process->cgroup, cgroup_file(left, "cgroup.kill"), "1");
}

static uint64_t count_oom_kills(const struct shell *shell) {
    return read_counter(shell->process->cgroup, "memory.events", "oom_kill ");
}

/* A job may still hold the one before. Returns it open, or -1. */
static int make_anew(const struct shell *shell, const char *name, mode_t type, int flags) {
    unlinkat(shell->folder, name, 0);
    if (mknodat(shell->folder, name, type | 0600, 0)) return -1;
    if (fchownat(shell->folder, name, shell->uid, shell->gid, 0)) return -1;
    return openat(shell->folder, name, flags | O_NONBLOCK | O_CLOEXEC);
}

static int make_file(const struct shell *shell, const char *name, struct buffer content) {
    int fd = make_anew(shell, name, S_IFREG, O_WRONLY);
    if (fd < 0) return errno;
    int error = write_all(fd, (struct bytes){content.data, content.size}, 0);
    close(fd);
    return error;
}

/* Some programs, such as ripgrep, act otherwise if their stdin is a file, however empty. */
static int make_input(const struct shell *shell, struct buffer input) {
    if (input.size) return make_file(shell, "stdin", input);
    unlinkat(shell->folder, "stdin", 0);
    return symlinkat("/dev/null", shell->folder, "stdin") ? errno : 0;
}

static void ask_status(struct shell *shell, const char *after) {
    dprintf(shell->process->input.fd, "%s\n%s %" PRIu64 "\n", after, shell->report, ++shell->question);
}

static int begin_turn(struct shell *shell, struct turn *turn) {
    int error = make_file(shell, "script", turn->script);
    if (error || (error = make_input(shell, turn->input))) return error;
    for (int i = 0; i < 2; i++) {
        struct output *output = &turn->command->outputs[i];
        int reader = make_anew(shell, STREAMS[i], S_IFIFO, O_RDONLY);
        if (reader < 0) return errno;
        turn->writers[i] = openat(shell->folder, STREAMS[i], O_WRONLY | O_NONBLOCK | O_CLOEXEC);
        if (turn->writers[i] < 0) {
            close(reader);
            return EMFILE;
        }
        output_open(output, reader, output->overflow, output->capacity);
    }
    leave_children(shell);
    turn->oom_kills = count_oom_kills(shell);
    turn->command->pid = shell->process->pid;
    turn->command->started_ms = awake_ms();
    ask_status(shell, shell->run);
    return 0;
}

static void end_turn(struct shell *shell, struct turn **link, int wait_status) {
    struct turn *turn = *link;
    struct command *command = turn->command;
    if (turn->interrupts) kill_children(shell);
    for (int i = 0; i < 2; i++)
        if (turn->writers[i] >= 0) close(turn->writers[i]);
    command->oom_killed = command->pid && count_oom_kills(shell) > turn->oom_kills;
    command->wait_status = command->tree_killed ? SIGKILL : wait_status;
    command->reaped = true;
    command->waiters--;
    *link = turn->next;
    free(turn->script.data);
    free(turn->input.data);
    free(turn);
}

static void refuse_turn(struct shell *shell, int error) {
    shell->turns->command->refusal = error;
    end_turn(shell, &shell->turns, 0);
}

/* The shell traps SIGURG, to abandon its command. Some builtins heed only SIGINT. */
static void interrupt(struct shell *shell, struct turn *turn) {
    if (turn->interrupts == MAX_INTERRUPTS) {
        kill_command(shell->process);
        turn->interrupt_ms = NEVER;
        return;
    }
    kill(shell->process->pid, SIGURG);
    kill(shell->process->pid, SIGCONT);
    if (turn->interrupts) kill(shell->process->pid, SIGINT);
    kill_children(shell);
    ask_status(shell, ""); /* the interrupt may have cost it the last question */
    turn->interrupt_ms = awake_ms() + (FIRST_INTERRUPT_MS << turn->interrupts++);
}

static void read_status(struct watch *pipe) {
    struct shell *shell = (struct shell *)pipe;
    char lines[1024] = "";
    if (read(pipe->fd, lines, sizeof lines - 1) <= 0) return;
    for (char *line = strtok(lines, "\n"); line; line = strtok(NULL, "\n")) {
        uint64_t question;
        unsigned char status;
        if (sscanf(line, "%" SCNu64 " %hhu", &question, &status) != 2) continue;
        if (question == shell->question && shell->turns && shell->turns->command->pid)
            end_turn(shell, &shell->turns, status << 8);
    }
}

static void free_shell(struct shell *shell) {
    static const char *const files[] = {"script", "stdin", "stdout", "stderr", "status"};
    for (size_t i = 0; i < COUNT(files); i++) unlinkat(shell->folder, files[i], 0);
    rmdir(shell->path);
    if (shell->folder >= 0) close(shell->folder);
    watch_close(&shell->status);
    free(shell->path);
    free(shell->run);
    free(shell->report);
    free(shell);
}

int open_shell(struct command *process, const char *user, const char *folder, struct dialect dialect) {
    struct account account;
    if (!find_account(user, &account)) return ERROR_NO_USER;
    if (mkdir(folder, 0711)) return errno;
    struct shell *shell = allocate(sizeof *shell);
    *shell = (struct shell){.process = process,
                            .path = copy_text(folder),
                            .run = copy_text(dialect.run),
                            .report = copy_text(dialect.report),
                            .folder = open(folder, O_DIRECTORY | O_CLOEXEC),
                            .uid = account.uid,
                            .gid = account.gid,
                            .next = shells};
    shell->status = (struct watch){.fd = make_anew(shell, "status", S_IFIFO, O_RDWR), .ready = read_status};
    if (shell->status.fd < 0) {
        int error = errno;
        free_shell(shell);
        return error;
    }
    watch_for(&shell->status, EPOLLIN);
    process->waiters++;
    shells = shell;
    return 0;
}

int queue_in_shell(struct shell *shell, const char *id, struct bytes script, struct bytes input,
                   const struct terms *terms) {
    struct turn **link = &shell->turns;
    for (size_t count = 1; *link; link = &(*link)->next)
        if (++count > MAX_QUEUED) return ERROR_SHELL_BUSY;
    struct turn *turn = *link = allocate(sizeof *turn);
    *turn = (struct turn){.command = add_shell_command(id, terms), .writers = {-1, -1}};
    turn->command->waiters++;
    put_raw(&turn->script, script.data, script.size);
    put_raw(&turn->input, input.data, input.size);
    return 0;
}

/* Returns when it must next be called. */
static uint64_t tend_turns(struct shell *shell) {
    for (struct turn **link = &shell->turns; *link;) { /* one that is killed as it waits never runs */
        if ((*link)->command->tree_killed && !(*link)->command->pid)
            end_turn(shell, link, 0);
        else
            link = &(*link)->next;
    }
    for (int error; shell->turns && !shell->turns->command->pid;)
        if ((error = begin_turn(shell, shell->turns))) refuse_turn(shell, error);

    struct turn *turn = shell->turns;
    if (!turn || !turn->command->tree_killed) return NEVER;
    if (awake_ms() >= turn->interrupt_ms) interrupt(shell, turn);
    return turn->interrupt_ms;
}

uint64_t tend_shells(void) {
    uint64_t next = NEVER;
    for (struct shell **link = &shells, *shell; (shell = *link);) {
        if (!shell->process->reaped) {
            uint64_t next_interrupt = tend_turns(shell);
            next = MIN(next, next_interrupt);
            link = &shell->next;
            continue;
        }
        if (shell->turns && shell->turns->command->pid)
            end_turn(shell, &shell->turns, shell->process->wait_status);
        while (shell->turns) refuse_turn(shell, ERROR_SHELL_ENDED);
        shell->process->waiters--;
        *link = shell->next;
        free_shell(shell);
    }
    return next;
}

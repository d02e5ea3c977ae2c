#include "spawn.h"

#include <errno.h>
#include <fcntl.h>
#include <grp.h>
#include <linux/sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "account.h"
#include "boot.h"
#include "roots.h"
#include "system.h"

#define LOGIN "AENV_LOGIN" /* asks for the variables that a login sets, and Docker does not */
#define USUAL_PIPE_BYTES (64 << 10)

/* The streams belong to the user, who could not otherwise reopen /dev/stdout. */
static int open_pipe(int *reader, int *writer, const struct account *owner) {
    int ends[2];
    if (pipe2(ends, O_CLOEXEC)) return errno;
    *reader = ends[0];
    *writer = ends[1];
    return fchown(*reader, owner->uid, owner->gid) ? errno : 0;
}

static int open_terminal(const struct recipe *recipe, const struct account *owner, int ours[3],
                         int theirs[3]) {
    const int flags = O_RDWR | O_NOCTTY | O_CLOEXEC;
    if ((ours[1] = posix_openpt(flags)) < 0 || unlockpt(ours[1]) ||
        ioctl(ours[1], TIOCSWINSZ, &recipe->terminal_size) ||
        (ours[0] = fcntl(ours[1], F_DUPFD_CLOEXEC, 0)) < 0)
        return errno;
    for (int i = 0; i < 3; i++)
        if ((theirs[i] = ioctl(ours[1], TIOCGPTPEER, flags)) < 0) return errno;
    return fchown(theirs[0], owner->uid, -1) ? errno : 0;
}

/* A pipe that holds it all. A file would start again for whoever opened /dev/stdin. */
static int open_given_input(struct bytes input, int *fd, const struct account *owner) {
    if (!input.size) return (*fd = open("/dev/null", O_RDONLY | O_CLOEXEC)) < 0 ? errno : 0;
    int writer = -1, error = open_pipe(fd, &writer, owner);
    if (!error && (fcntl(writer, F_SETPIPE_SZ, MAX(input.size, USUAL_PIPE_BYTES)) < 0 ||
                   write(writer, input.data, input.size) != (ssize_t)input.size))
        error = ENOMEM;
    if (writer >= 0) close(writer);
    return error;
}

static int open_streams(const struct recipe *recipe, const struct account *owner, int ours[3],
                        int theirs[3]) {
    if (recipe->input_kind == INPUT_TERMINAL) return open_terminal(recipe, owner, ours, theirs);
    int error = recipe->input_kind == INPUT_PIPE
                    ? open_pipe(&theirs[0], &ours[0], owner)
                    : open_given_input(recipe->given_input, theirs, owner);
    for (int i = 1; i < 3 && !error; i++) error = open_pipe(&ours[i], &theirs[i], owner);
    return error;
}

/* With root's rights, as under Docker: an image's USER need have none to its WORKDIR. */
static int open_cwd(const struct recipe *recipe, const struct account *account) {
    if (chdir(account->home) && chdir("/")) return -1;
    int fd = chdir(*recipe->cwd ? recipe->cwd : ".") ? -1 : open(".", O_PATH | O_CLOEXEC);
    act_as_root();
    return fd;
}

static void complete_environment(const struct account *account) {
    char hostname[HOST_NAME_MAX + 1];
    if (!gethostname(hostname, sizeof hostname)) setenv("HOSTNAME", hostname, false);
    const char *home = getenv("HOME");
    if (!home || !*home) setenv("HOME", account->home, true);
    if (getenv(LOGIN) && *account->name) {
        setenv("USER", account->name, false);
        setenv("LOGNAME", account->name, false);
    }
    unsetenv(LOGIN);
}

static _Noreturn void become(const struct recipe *recipe, const struct account *account, int cwd,
                             const int streams[3]) {
    sigset_t none;
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, NULL);
    setpriority(PRIO_PROCESS, 0, 0);
    write_text(system_root, OWN_OOM_SCORE, "0");
    for (int i = 0; i < 3; i++) dup2(streams[i], i);

    bool has_joined = join_service();
    environ = recipe->env;
    complete_environment(account);
    if (has_joined && !fchdir(cwd) && !setgroups(account->group_count, account->groups) &&
        !setgid(account->gid) && !setuid(account->uid))
        execvp(recipe->argv[0], recipe->argv);
    int status = errno == ENOENT ? 127 : 126;
    dprintf(STDERR_FILENO, "%s: %m\n", recipe->argv[0]);
    _exit(status);
}

static void close_all(int fds[3]) {
    for (int i = 0; i < 3; i++)
        if (fds[i] >= 0) close(fds[i]);
}

/* Born in its cgroup: joining one later waits for an RCU grace period. */
static pid_t fork_into(int cgroup) {
    struct clone_args how = {.flags = CLONE_INTO_CGROUP, .exit_signal = SIGCHLD, .cgroup = cgroup};
    return syscall(SYS_clone3, &how, sizeof how);
}

static pid_t fork_session(int cgroup) {
    pid_t pid = fork_into(cgroup);
    if (!pid) setsid();
    return pid;
}

static pid_t fork_without_terminal(int cgroup) {
    pid_t pid = fork_into_service(true) ? fork_session(cgroup) : -1;
    if (pid) fork_into_service(false);
    return pid;
}

/* Returns only in a sibling, which has the terminal's foreground and whose pid goes to `report`.
 * The leader stays out of a service's pid namespace, so that this is the pid that envd sees. */
static void lead_terminal(int terminal, int report) {
    sigset_t all;
    sigfillset(&all);
    sigprocmask(SIG_SETMASK, &all, NULL);
    ioctl(terminal, TIOCSCTTY, 0);
    struct clone_args how = {.flags = CLONE_PARENT};
    pid_t pid = fork_into_service(true) ? syscall(SYS_clone3, &how, sizeof how) : -1;
    if (!pid) {
        setpgid(0, 0);
        tcsetpgrp(terminal, getpid());
        return;
    }
    if (pid < 0 || write(report, &pid, sizeof pid) < 0) _exit(1);
    prctl(PR_SET_NAME, "terminal");
    syscall(SYS_close_range, 0, ~0U, 0);
    for (;;) pause();
}

/* As fork. Were the command the session's leader, its exit would kill the filters of its output. */
static pid_t fork_in_terminal(int cgroup, int terminal, pid_t *leader) {
    int report[2];
    if (pipe2(report, O_CLOEXEC)) return -1;
    if (!(*leader = fork_session(cgroup))) {
        lead_terminal(terminal, report[1]);
        return 0;
    }
    pid_t pid = -1;
    close(report[1]);
    if (*leader > 0 && read(report[0], &pid, sizeof pid) <= 0) errno = EAGAIN;
    close(report[0]);
    return pid;
}

int spawn(const struct recipe *recipe, int cgroup, struct spawned *spawned) {
    struct account account;
    if (!find_account(recipe->user, &account)) return ERROR_NO_USER;
    int cwd = open_cwd(recipe, &account);
    if (cwd < 0) return ERROR_BAD_CWD;

    *spawned = (struct spawned){.streams = {-1, -1, -1}};
    int theirs[3] = {-1, -1, -1}, *ours = spawned->streams;
    int error = open_streams(recipe, &account, ours, theirs);
    if (!error) {
        spawned->pid = recipe->input_kind == INPUT_TERMINAL
                           ? fork_in_terminal(cgroup, theirs[0], &spawned->session_leader)
                           : fork_without_terminal(cgroup);
        if (spawned->pid == 0) become(recipe, &account, cwd, theirs);
        if (spawned->pid < 0) error = errno;
    }
    close(cwd);
    close_all(theirs);
    if (error) close_all(ours);
    return error;
}

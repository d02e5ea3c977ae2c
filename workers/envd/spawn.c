#include "spawn.h"

#include <errno.h>
#include <fcntl.h>
#include <grp.h>
#include <linux/sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "account.h"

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

static int open_given_input(struct bytes input, int *fd) {
    *fd = input.size ? memfd_create("stdin", MFD_CLOEXEC) : open("/dev/null", O_RDONLY | O_CLOEXEC);
    if (*fd < 0) return errno;
    return input.size && pwrite(*fd, input.data, input.size, 0) != (ssize_t)input.size ? ENOMEM : 0;
}

static int open_streams(const struct recipe *recipe, const struct account *owner, int ours[3],
                        int theirs[3]) {
    if (recipe->input_kind == INPUT_TERMINAL) return open_terminal(recipe, owner, ours, theirs);
    int error = recipe->input_kind == INPUT_PIPE ? open_pipe(&theirs[0], &ours[0], owner)
                                                 : open_given_input(recipe->given_input, theirs);
    for (int i = 1; i < 3 && !error; i++) error = open_pipe(&ours[i], &theirs[i], owner);
    return error;
}

static int open_cwd(const struct recipe *recipe, const struct account *account) {
    act_as(account);
    int fd = chdir(*recipe->cwd ? recipe->cwd : ".") ? -1 : open(".", O_PATH | O_CLOEXEC);
    act_as_root();
    return fd;
}

static _Noreturn void become(const struct recipe *recipe, const struct account *account, int cwd,
                             const int streams[3]) {
    sigset_t none;
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, NULL);
    setpriority(PRIO_PROCESS, 0, 0);
    setsid();
    for (int i = 0; i < 3; i++) dup2(streams[i], i);
    if (recipe->input_kind == INPUT_TERMINAL) ioctl(STDIN_FILENO, TIOCSCTTY, 0);

    environ = recipe->env;
    setenv("HOME", account->home, false);
    if (*account->name) {
        setenv("USER", account->name, false);
        setenv("LOGNAME", account->name, false);
    }
    if (!fchdir(cwd) && !setgroups(account->group_count, account->groups) &&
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

int spawn(const struct recipe *recipe, int cgroup, pid_t *pid, int ours[3]) {
    struct account account;
    if (!find_account(recipe->user, &account)) return ERROR_NO_USER;
    int cwd = open_cwd(recipe, &account);
    if (cwd < 0) return ERROR_BAD_CWD;

    int theirs[3] = {-1, -1, -1};
    ours[0] = ours[1] = ours[2] = -1;
    int error = open_streams(recipe, &account, ours, theirs);
    if (!error) {
        /* Born in its cgroup: joining one later waits for an RCU grace period. */
        struct clone_args how = {
            .flags = CLONE_INTO_CGROUP, .exit_signal = SIGCHLD, .cgroup = cgroup};
        *pid = syscall(SYS_clone3, &how, sizeof how);
        if (*pid == 0) become(recipe, &account, cwd, theirs);
        if (*pid < 0) error = errno;
    }
    close(cwd);
    close_all(theirs);
    if (error) close_all(ours);
    return error;
}

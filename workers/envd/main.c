/* envd: PID 1 of every guest. It mounts the disk, then answers the host's requests for ever. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "account.h"
#include "boot.h"
#include "command.h"
#include "connection.h"
#include "link.h"
#include "listener.h"
#include "requests.h"
#include "roots.h"
#include "shell.h"
#include "system.h"
#include "waiting.h"
#include "watcher.h"

/* Starts a connection. The host resends whatever it is still waiting for. */
static int hello(struct request *request, struct buffer *reply) {
    (void)request;
    forget_waiting_requests();
    link_forget_replies();
    put_number(reply, PROTOCOL_VERSION);
    return 0;
}

static int report_account(struct request *request, struct buffer *reply) {
    struct account account;
    if (!find_account(take_text(request), &account)) return ERROR_NO_USER;
    put_number(reply, account.uid);
    put_number(reply, account.gid);
    return 0;
}

enum {
    AS_USER = 1, /* its first field names the user whose rights it has */
    ONCE = 2,    /* repeating it would do harm, so a resent request gets the first reply again */
    BARE = 4,    /* its paths are on the disk itself, whatever is mounted over it */
};

static const struct {
    handler *handle;
    int flags;
} operations[OP_COUNT] = {
    [OP_HELLO] = {hello, 0},
    [OP_IDENTIFY] = {identify, 0},
    [OP_SPAWN] = {spawn_command, 0},
    [OP_READ_OUTPUT] = {read_output, 0},
    [OP_WRITE_INPUT] = {write_input, ONCE},
    [OP_AWAIT_INPUT] = {await_input, 0},
    [OP_CLOSE_INPUT] = {close_input, 0},
    [OP_SIGNAL] = {signal_command, ONCE},
    [OP_RESIZE] = {resize_terminal, 0},
    [OP_STAT] = {stat_path, AS_USER},
    [OP_LIST] = {list_folder, AS_USER},
    [OP_READ_FILE] = {read_file, AS_USER},
    [OP_WRITE_FILE] = {write_file, AS_USER},
    [OP_MAKE_FOLDERS] = {make_folders, AS_USER},
    [OP_SYMLINK] = {make_symlink, AS_USER | ONCE},
    [OP_RENAME] = {rename_path, AS_USER | ONCE},
    [OP_UNLINK] = {unlink_path, AS_USER | ONCE},
    [OP_CHMOD] = {change_mode, AS_USER},
    [OP_CHOWN] = {change_owner, AS_USER},
    [OP_FIND_ACCOUNT] = {report_account, 0},
    [OP_DISK_INSPECT] = {inspect_path, BARE},
    [OP_DISK_LIST] = {list_folder, BARE},
    [OP_DISK_READ] = {read_file, BARE},
    [OP_DISK_WRITE] = {write_file, BARE},
    [OP_DISK_PLACE] = {place_path, BARE | ONCE},
    [OP_DISK_CLOSE] = {close_disk, 0},
    [OP_DISK_REOPEN] = {reopen_disk, 0},
    [OP_CONNECT] = {connect_port, 0},
    [OP_RECEIVE] = {receive_data, 0},
    [OP_SEND] = {send_data, 0},
    [OP_DISCONNECT] = {disconnect, 0},
    [OP_DESCRIBE] = {describe_path, AS_USER},
    [OP_LIST_FOLDERS] = {list_folders, AS_USER},
    [OP_REMOVE_TREE] = {remove_tree, AS_USER | ONCE},
    [OP_SET_ATTRIBUTE] = {set_attribute, AS_USER},
    [OP_WATCH] = {watch_folder, 0},
    [OP_READ_CHANGES] = {read_changes, 0},
    [OP_UNWATCH] = {stop_watching_folder, ONCE},
    [OP_LIST_COMMANDS] = {list_commands, 0},
    [OP_MEASURE] = {measure, 0},
    [OP_CHECK_SHELL] = {check_shell, 0},
    [OP_ADOPT_SHELL] = {adopt_shell, 0},
    [OP_RUN_IN_SHELL] = {run_in_shell, 0},
    [OP_LISTEN] = {listen_on_ports, 0},
    [OP_LIST_CALLERS] = {list_callers, 0},
    [OP_ADD_DRIVE] = {add_drive, ONCE},
    [OP_BIND_DRIVE] = {bind_drive, ONCE},
    [OP_UNBIND_DRIVE] = {unbind_drive, ONCE},
    [OP_LIST_FREE] = {list_free, 0},
};

static int run(uint32_t operation, struct request *request, struct buffer *reply) {
    handler *handle = operations[operation].handle;
    if (operations[operation].flags & BARE) return on_bare_disk(handle, request, reply);
    if (!(operations[operation].flags & AS_USER)) return handle(request, reply);
    struct account account;
    if (!find_account(take_text(request), &account)) return ERROR_NO_USER;
    act_as(&account);
    int error = handle(request, reply);
    act_as_root();
    return error;
}

/* Ids count up, and the host has fewer requests in flight than there are slots here. */
static int run_once(uint32_t operation, struct request *request, struct buffer *reply) {
    static struct outcome {
        uint64_t id;
        int error, size;
        char fields[sizeof(uint64_t)];
    } outcomes[4096];

    struct outcome *outcome = &outcomes[request->id % COUNT(outcomes)];
    if (outcome->id == request->id) {
        put_raw(reply, outcome->fields, outcome->size);
    } else {
        outcome->id = request->id;
        outcome->error = run(operation, request, reply);
        outcome->size = MIN(reply->size, sizeof outcome->fields);
        if (outcome->size) memcpy(outcome->fields, reply->data, outcome->size);
    }
    return outcome->error;
}

static int dispatch(uint64_t operation, struct request *request, struct buffer *reply) {
    if (operation >= OP_COUNT || !operations[operation].handle) return ENOSYS;
    return (operations[operation].flags & ONCE ? run_once : run)(operation, request, reply);
}

static int dispatch_within(struct request *request, struct buffer *reply) {
    const char *name = take_text(request);
    uint64_t operation = take_number(request);
    if (request->malformed) return EPROTO;
    int error = enter_service(name) ?: dispatch(operation, request, reply);
    leave_service();
    return error;
}

static void answer(uint32_t operation, struct request *request) {
    static struct buffer reply;
    reply.size = 0;
    int error = operation == OP_WITHIN ? dispatch_within(request, &reply)
                                       : dispatch(operation, request, &reply);
    if (error) reply.size = 0;
    if (error != ANSWER_LATER) link_reply(request->id, error, &reply);
}

/* An emulated x86 guest sees the host's timestamp counter but cannot calibrate it reliably, so the
 * host runs `envd --tsc-khz` and tells the guest's kernel. */
static int print_tsc_khz(void) {
#ifdef __x86_64__
    uint64_t ns[2], ticks[2];
    for (int i = 0; i < 2; i++) {
        if (i) usleep(100000);
        do { /* again if we were preempted between the two clocks */
            ns[i] = monotonic_ns();
            ticks[i] = __builtin_ia32_rdtsc();
        } while (monotonic_ns() - ns[i] > 20000);
    }
    printf("%.0f\n", 1e6 * (ticks[1] - ticks[0]) / (ns[1] - ns[0]));
#endif
    return 0;
}

int main(int argc, char **argv) {
    if (argc == 2 && !strcmp(argv[1], "--tsc-khz")) return print_tsc_khz();
    /* These come from the kernel's command line. */
    const char *transport = getenv("AENV_LINK"), *root_bytes = getenv("AENV_ROOT_BYTES");
    if (getpid() != 1 || !transport || !root_bytes) {
        fputs("envd runs only as the init process of an aenv guest\n", stderr);
        return 2;
    }
    boot(strtoull(root_bytes, NULL, 10));
    loop_start();
    commands_start();
    link_start(transport, answer);
    for (;;) {
        expire_commands();
        uint64_t next_interrupt = tend_shells(), next_ending = tend_commands();
        uint64_t next_timeout = MIN(next_interrupt, next_ending);
        uint64_t next_answer = answer_waiting_requests();
        uint64_t next_reset = tend_connections(), next_stop = tend_watchers();
        tend_listeners();
        loop_once(MIN(MIN(next_timeout, next_answer), MIN(next_reset, next_stop)));
    }
}

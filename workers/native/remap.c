/* Mapping files into a stock VMM's guest memory. vmm/memory.py says which, and where.
 *
 * A VMM restores from one file, and a snapshot is many. Linux cannot change another process's
 * mappings, so we stop the VMM's main thread as a debugger would, have it make the calls itself,
 * and put it back as it was. A stop costs more than a call, so they are made by a loop in one go.
 *
 * All calls on one tracee must come from one thread. Each returns 0 or -errno.
 */
#include <elf.h>
#include <errno.h>
#include <signal.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/ptrace.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/user.h>
#include <sys/wait.h>
#include <unistd.h>

#define MAX_FILES 253 /* that one message can carry */
#define SYSCALL_STOP (SIGTRAP | 0x80)
#define PARKED (SIGTRAP | PTRACE_EVENT_STOP << 8)
#define TRY(call)                                                                                  \
    do {                                                                                           \
        if ((call) < 0)                                                                            \
            return -errno;                                                                         \
    } while (0)

/* The loop makes the calls of a table until one fails or has the number -1, and then traps. */
struct call {
    int64_t number;
    uint64_t arguments[6];
};
extern const char loop_start[], loop_end[];
typedef struct user_regs_struct registers;

#if defined(__x86_64__)
#define SYSCALL_BYTES 2
#define RESULT(state) (state).rax
__asm__(".section .rodata; .hidden loop_start, loop_end; .globl loop_start, loop_end\n"
        "loop_start: mov %rdi, %rbx\n"
        "1: xor %eax, %eax; cmpq $-1, (%rbx); je 2f\n"
        "   mov (%rbx), %rax; mov 8(%rbx), %rdi; mov 16(%rbx), %rsi; mov 24(%rbx), %rdx\n"
        "   mov 32(%rbx), %r10; mov 40(%rbx), %r8; mov 48(%rbx), %r9; add $56, %rbx\n"
        "   syscall; test %rax, %rax; jns 1b\n"
        "2: int3; .balign 8; loop_end: .text");

static void aim(registers *state, uint64_t address, struct call call) {
    state->rip = address, state->rax = call.number;
    state->orig_rax = -1; /* or the kernel would restart the call that we interrupted */
    state->rdi = call.arguments[0], state->rsi = call.arguments[1], state->rdx = call.arguments[2];
    state->r10 = call.arguments[3], state->r8 = call.arguments[4], state->r9 = call.arguments[5];
}
#elif defined(__aarch64__)
#define SYSCALL_BYTES 4
#define RESULT(state) (state).regs[0]
__asm__(".section .rodata; .hidden loop_start, loop_end; .globl loop_start, loop_end\n"
        ".balign 8; loop_start: mov x9, x0\n"
        "1: mov x0, #0; ldr x8, [x9]; tbnz x8, #63, 2f\n"
        "   ldp x0, x1, [x9, #8]; ldp x2, x3, [x9, #24]; ldp x4, x5, [x9, #40]; add x9, x9, #56\n"
        "   svc #0; tbz x0, #63, 1b\n"
        "2: brk #0; .balign 8; loop_end: .text");

static void aim(registers *state, uint64_t address, struct call call) {
    state->pc = address, state->regs[8] = call.number;
    memcpy(state->regs, call.arguments, sizeof call.arguments);
}
#endif

/* `size` bytes at `offset` of the guest's memory, from the same offset of a file, or zeros if -1. */
struct run {
    int64_t offset, size, file;
};

/* The part of the guest's memory from `offset` lies at `address`. */
struct region {
    uint64_t address, offset, size;
};

struct tracee {
    pid_t pid;
    uint64_t syscall_address, scratch, held_signals;
    registers saved;
};

/* What we lay out in the VMM. The table follows it. */
struct scratch {
    char loop[128];
    int sockets[2];
    struct msghdr message;
    union {
        struct cmsghdr header;
        char bytes[CMSG_SPACE(MAX_FILES * sizeof(int))];
    } control;
};
#define REMOTE(tracee, field) ((tracee)->scratch + offsetof(struct scratch, field))

static int fail(int error) {
    errno = error;
    return -1;
}

static int await_stop(struct tracee *tracee) {
    int status;
    while (waitpid(tracee->pid, &status, __WALL) < 0)
        if (errno != EINTR)
            return -1;
    return WIFSTOPPED(status) ? status >> 8 : fail(ESRCH);
}

/* Signals that come meanwhile are held back, as their handlers must not run on our registers. */
static int run_until(struct tracee *tracee, int wanted) {
    while (true) {
        if (wanted == PARKED && ptrace(PTRACE_INTERRUPT, tracee->pid, 0, 0) < 0)
            return -1;
        if (ptrace(wanted == SYSCALL_STOP ? PTRACE_SYSCALL : PTRACE_CONT, tracee->pid, 0, 0) < 0)
            return -1;
        int stop = await_stop(tracee);
        if (stop < 0 || stop == wanted || (wanted == PARKED && stop >> 8 == PTRACE_EVENT_STOP))
            return stop < 0 ? -1 : 0;
        if (stop == SIGSEGV || stop == SIGBUS || stop == SIGILL || stop == SIGSYS)
            return fail(EFAULT);
        if (stop <= 64)
            tracee->held_signals |= 1ULL << (stop - 1);
    }
}

static int next_syscall_stop(struct tracee *tracee, struct __ptrace_syscall_info *info) {
    if (run_until(tracee, SYSCALL_STOP) < 0 ||
        ptrace(PTRACE_GET_SYSCALL_INFO, tracee->pid, sizeof *info, info) < 0)
        return -1;
    tracee->syscall_address = info->instruction_pointer - SYSCALL_BYTES;
    return 0;
}

static int move_registers(struct tracee *tracee, int direction, registers *state) {
    return ptrace(direction, tracee->pid, NT_PRSTATUS, &(struct iovec){state, sizeof *state});
}

static int move_bytes(struct tracee *tracee, typeof(process_vm_readv) move, void *ours,
                      uint64_t theirs, size_t size) {
    struct iovec local = {ours, size}, remote = {(void *)theirs, size};
    ssize_t moved = move(tracee->pid, &local, 1, &remote, 1, 0);
    return moved < 0 ? -1 : (size_t)moved == size ? 0 : fail(EFAULT);
}

static int64_t run_at(struct tracee *tracee, uint64_t address, struct call call, int stop) {
    registers state = tracee->saved;
    aim(&state, address, call);
    if (move_registers(tracee, PTRACE_SETREGSET, &state) < 0 || run_until(tracee, stop) < 0 ||
        (stop == SYSCALL_STOP && run_until(tracee, stop) < 0) ||
        move_registers(tracee, PTRACE_GETREGSET, &state) < 0)
        return -1;
    int64_t result = RESULT(state);
    return result < 0 ? fail(-result) : result;
}

static int64_t make_call(struct tracee *tracee, struct call call) {
    return run_at(tracee, tracee->syscall_address, call, SYSCALL_STOP);
}

/* `calls` must have room for one more. */
static int make_calls(struct tracee *tracee, struct call *calls, size_t count) {
    uint64_t table = tracee->scratch + sizeof(struct scratch);
    calls[count] = (struct call){.number = -1};
    if (move_bytes(tracee, process_vm_writev, calls, table, (count + 1) * sizeof *calls) < 0)
        return -1;
    return run_at(tracee, REMOTE(tracee, loop), (struct call){0, {table}}, SIGTRAP);
}

static int send_files(struct tracee *tracee, int their_socket, const int *files, int count) {
    int process = syscall(SYS_pidfd_open, tracee->pid, 0);
    if (process < 0)
        return -1;
    int socket = syscall(__NR_pidfd_getfd, process, their_socket, 0);
    close(process);
    if (socket < 0)
        return -1;
    struct scratch ours = {.control.header = {CMSG_LEN(count * sizeof(int)), SOL_SOCKET, SCM_RIGHTS}};
    memcpy(CMSG_DATA(&ours.control.header), files, count * sizeof(int));
    struct msghdr message = {.msg_control = &ours.control,
                             .msg_controllen = CMSG_SPACE(count * sizeof(int))};
    int sent = sendmsg(socket, &message, MSG_DONTWAIT | MSG_NOSIGNAL);
    close(socket);
    return sent;
}

/* It has no path to them. `theirs` gets the numbers that it knows them by. */
static int hand_over(struct tracee *tracee, const int *files, int count, int *theirs) {
    struct scratch copy = {.message = {.msg_control = (void *)REMOTE(tracee, control),
                                       .msg_controllen = sizeof copy.control}};
    struct call calls[4] = {{SYS_socketpair, {AF_UNIX, SOCK_DGRAM, 0, REMOTE(tracee, sockets)}}};
    if (move_bytes(tracee, process_vm_writev, &copy.message, REMOTE(tracee, message),
                   sizeof copy.message) < 0 ||
        make_calls(tracee, calls, 1) < 0 ||
        move_bytes(tracee, process_vm_readv, copy.sockets, REMOTE(tracee, sockets),
                   sizeof copy.sockets) < 0 ||
        send_files(tracee, copy.sockets[0], files, count) < 0)
        return -1;
    calls[0] = (struct call){SYS_recvmsg, {copy.sockets[1], REMOTE(tracee, message), MSG_DONTWAIT}};
    calls[1] = (struct call){SYS_close, {copy.sockets[0]}};
    calls[2] = (struct call){SYS_close, {copy.sockets[1]}};
    if (make_calls(tracee, calls, 3) < 0 ||
        move_bytes(tracee, process_vm_readv, &copy, tracee->scratch, sizeof copy) < 0)
        return -1;
    if (copy.control.header.cmsg_len != CMSG_LEN(count * sizeof(int)))
        return fail(EMFILE);
    memcpy(theirs, CMSG_DATA(&copy.control.header), count * sizeof(int));
    return 0;
}

static int map_runs(struct tracee *tracee, const struct region *region, const struct run *runs,
                    int64_t run_count, const int *files, int file_count, struct call *calls) {
    for (const char *word = loop_start; word < loop_end; word += sizeof(long)) {
        long code;
        memcpy(&code, word, sizeof code);
        if (ptrace(PTRACE_POKETEXT, tracee->pid, REMOTE(tracee, loop) + word - loop_start, code) < 0)
            return -1;
    }
    int theirs[MAX_FILES];
    if (file_count && hand_over(tracee, files, file_count, theirs) < 0)
        return -1;
    size_t count = 0;
    int64_t first = region->offset, last = first + region->size;
    for (const struct run *run = runs; run < runs + run_count; run++) {
        int64_t start = run->offset > first ? run->offset : first;
        int64_t end = run->offset + run->size < last ? run->offset + run->size : last;
        bool is_zeros = run->file < 0;
        int flags = MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE | (is_zeros ? MAP_ANONYMOUS : 0);
        if (run->file >= file_count)
            return fail(EINVAL);
        if (start < end)
            calls[count++] = (struct call){
                SYS_mmap,
                {region->address + start - first, end - start, PROT_READ | PROT_WRITE, flags,
                 is_zeros ? -1 : theirs[run->file], is_zeros ? 0 : start}};
    }
    for (int i = 0; i < file_count; i++)
        calls[count++] = (struct call){SYS_close, {theirs[i]}};
    return make_calls(tracee, calls, count);
}

size_t remap_tracee_bytes(void) { return sizeof(struct tracee); }

/* `tracee` is zeros. It stays stopped between calls, and dies if we do. */
int remap_attach(struct tracee *tracee, pid_t pid) {
    tracee->pid = pid;
    TRY(ptrace(PTRACE_SEIZE, pid, 0, PTRACE_O_TRACESYSGOOD | PTRACE_O_EXITKILL));
    TRY(ptrace(PTRACE_INTERRUPT, pid, 0, 0));
    int stop = await_stop(tracee);
    TRY(stop);
    if (stop <= 64)
        tracee->held_signals |= 1ULL << (stop - 1);
    return 0;
}

/* Lets it run until it has mapped a part of some file privately. */
int remap_await_mapping(struct tracee *tracee, struct region *found) {
    struct __ptrace_syscall_info info;
    do
        TRY(next_syscall_stop(tracee, &info));
    while (info.op != PTRACE_SYSCALL_INFO_ENTRY || info.entry.nr != SYS_mmap ||
           (info.entry.args[3] & (MAP_TYPE | MAP_ANONYMOUS)) != MAP_PRIVATE);
    *found = (struct region){.offset = info.entry.args[5], .size = info.entry.args[1]};
    TRY(next_syscall_stop(tracee, &info));
    found->address = info.exit.rval;
    return info.exit.is_error ? info.exit.rval : 0;
}

/* Maps, in order, as much of the runs as lies in the region. */
int remap_runs(struct tracee *tracee, const struct region *region, const struct run *runs,
               int64_t run_count, const int *files, int file_count) {
    if (file_count > MAX_FILES)
        return -EINVAL;
    struct __ptrace_syscall_info info;
    if (!tracee->syscall_address)
        TRY(next_syscall_stop(tracee, &info));
    TRY(run_until(tracee, PARKED)); /* outside any call, where all of its state is in registers */
    TRY(move_registers(tracee, PTRACE_GETREGSET, &tracee->saved));

    size_t table_bytes = (run_count + file_count + 4) * sizeof(struct call);
    uint64_t size = sizeof(struct scratch) + table_bytes;
    struct call *calls = malloc(table_bytes);
    int64_t scratch = make_call(tracee, (struct call){
        SYS_mmap, {0, size, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1}});
    tracee->scratch = scratch;
    int error = scratch < 0 ? errno : calls ? 0 : ENOMEM;
    if (!error && map_runs(tracee, region, runs, run_count, files, file_count, calls) < 0)
        error = errno;
    free(calls);
    if ((scratch >= 0 && make_call(tracee, (struct call){SYS_munmap, {scratch, size}}) < 0) ||
        run_until(tracee, PARKED) < 0 ||
        move_registers(tracee, PTRACE_SETREGSET, &tracee->saved) < 0) {
        error = error ?: errno;
        if (ptrace(PTRACE_GETEVENTMSG, tracee->pid, 0, &size) == 0) /* so the pid is still its */
            kill(tracee->pid, SIGKILL);
    }
    return -error;
}

void remap_detach(struct tracee *tracee) {
    if (ptrace(PTRACE_DETACH, tracee->pid, 0, 0) == 0) {
        for (int signal = 1; signal <= 64; signal++)
            if (tracee->held_signals >> (signal - 1) & 1)
                kill(tracee->pid, signal);
    } else {
        while (await_stop(tracee) >= 0) /* It is dying, and its parent hears only after we have. */
            ptrace(PTRACE_DETACH, tracee->pid, 0, 0);
    }
}

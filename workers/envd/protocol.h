/* The wire protocol. aenv_workers/guest/protocol.py is the other half; docs/formats.md describes it.
 * Snapshots keep their own envd running, so a number here is never reused or given a new meaning. */
#pragma once

#include <stdint.h>

#define PROTOCOL_VERSION 1
#define VSOCK_PORT 49983
#define SYSTEM_DRIVE_BYTES (1 << 30)

#define MAX_REQUEST_BYTES (4 << 20)
#define MAX_DATA_BYTES (256 << 10) /* of file or stream data in one reply field */
#define PAGE_BYTES (64 << 10)      /* after which a list takes no further item */
#define MAX_ATTRIBUTES_BYTES (16 << 10)

/* Frames are delimited and escaped as in RFC 1055, so that either side finds the next frame after
 * a snapshot has cut one short. */
enum { FRAME_END = 0xC0, FRAME_ESCAPE = 0xDB, ESCAPED_END = 0xDC, ESCAPED_ESCAPE = 0xDD };

struct header {
    uint64_t id;   /* a resent request keeps its id */
    uint32_t size; /* of the fields that follow */
    uint32_t code; /* a request's operation; a reply's errno, or 0 */
};

enum operation {
    OP_HELLO = 1,
    OP_IDENTIFY,
    OP_SPAWN,
    OP_READ_OUTPUT,
    OP_WRITE_INPUT,
    OP_AWAIT_INPUT,
    OP_CLOSE_INPUT,
    OP_SIGNAL,
    OP_RESIZE,
    OP_STAT,
    OP_LIST,
    OP_READ_FILE,
    OP_WRITE_FILE,
    OP_MAKE_FOLDERS,
    OP_SYMLINK,
    OP_RENAME,
    OP_UNLINK,
    OP_CHMOD,
    OP_CHOWN,
    OP_FIND_ACCOUNT,
    OP_DISK_INSPECT,
    OP_DISK_LIST,
    OP_DISK_READ,
    OP_DISK_PLACE,
    OP_DISK_CLOSE,
    OP_DISK_REOPEN,
    OP_CONNECT,
    OP_RECEIVE,
    OP_SEND,
    OP_DISCONNECT,
    OP_DESCRIBE,
    OP_LIST_FOLDERS,
    OP_REMOVE_TREE,
    OP_SET_ATTRIBUTE,
    OP_WATCH,
    OP_READ_CHANGES,
    OP_UNWATCH,
    OP_LIST_COMMANDS = 39, /* 38 is retired */
    OP_MEASURE,
    OP_CHECK_SHELL,
    OP_ADOPT_SHELL,
    OP_RUN_IN_SHELL,
    OP_LISTEN,
    OP_LIST_CALLERS,
    OP_WITHIN, /* a service's name and an operation, and then that operation's fields */
    OP_ADD_DRIVE,
    OP_BIND_DRIVE,
    OP_UNBIND_DRIVE,
    OP_DISK_WRITE,
    OP_LIST_FREE,
    OP_COUNT,
};

/* Failures that errno has no number for. */
enum {
    ERROR_NO_USER = 1000,
    ERROR_NO_COMMAND,
    ERROR_BAD_CWD,
    ERROR_NO_CONNECTION,
    ERROR_TOO_MANY_CONNECTIONS,
    ERROR_NO_WATCHER,
    ERROR_TOO_MANY_WATCHES,
    ERROR_SHELL_ENDED,
    ERROR_SHELL_BUSY,
    ERROR_SERVICE_EXITED,
};

enum input_kind { INPUT_GIVEN, INPUT_PIPE, INPUT_TERMINAL };

/* What a read of output waits for. FOR_EXIT_DRAINING also stops the command from ever blocking. */
enum wait_kind { FOR_OUTPUT, FOR_EXIT, FOR_EXIT_DRAINING };

/* What a full output buffer does with more output. */
enum overflow { KEEP_FIRST, KEEP_LAST, BLOCK_WRITER };

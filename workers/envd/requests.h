/* The handlers of the host's requests, one for each operation in protocol.h. */
#pragma once

#include "fields.h"

/* A handler appends its reply's fields and returns 0, or returns an error number, or ANSWER_LATER. */
typedef int handler(struct request *request, struct buffer *reply);
enum { ANSWER_LATER = -1 };

/* identity.c */
handler identify;

/* command_requests.c */
handler spawn_command, read_output, write_input, await_input, close_input, signal_command,
    resize_terminal, list_commands;

/* shell_requests.c */
handler check_shell, adopt_shell, run_in_shell;

/* connection_requests.c */
handler connect_port, receive_data, send_data, disconnect, list_callers;

/* file_requests.c: each runs as the user that its first field names. */
handler stat_path, list_folder, read_file, write_file, make_folders, make_symlink, rename_path,
    unlink_path, change_mode, change_owner;
/* Returns an error number, or 0. */
int write_all(int fd, struct bytes data, uint64_t offset);

/* tree_requests.c: likewise. */
handler describe_path, list_folders, remove_tree, set_attribute;

/* watcher_requests.c */
handler watch_folder, read_changes, stop_watching_folder;

/* drives.c */
handler add_drive, bind_drive, unbind_drive, list_free;

/* metrics.c */
handler measure;

/* disk_requests.c */
handler inspect_path, place_path, close_disk, reopen_disk;
/* Runs a handler with nothing mounted over the disk's folders, as /dev and /proc otherwise are. */
int on_bare_disk(handler *handle, struct request *request, struct buffer *reply);

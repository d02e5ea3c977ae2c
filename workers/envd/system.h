/* Thin wrappers over the C library. */
#pragma once

#include <dirent.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define COUNT(array) (sizeof(array) / sizeof *(array))

#define CGROUP_ROOT "/sys/fs/cgroup"
#define CLONE_ONE_MOUNT 1 /* OPEN_TREE_CLONE, which older C libraries lack */

/* Reports errno on the console and exits, which panics the guest's kernel. */
_Noreturn void die(const char *what);
/* Zeroed memory, or death. */
void *allocate(size_t size);
char *copy_text(const char *text);

/* Leaves `text` as it is if the file cannot be read. */
void read_text(int folder, const char *name, char *text, size_t size);
bool write_text(int folder, const char *name, const char *text);
/* The value after `key` in a file of "key value" lines, or 0. */
uint64_t read_counter(int folder, const char *name, const char *key);
/* As readdir, without "." and "..". */
struct dirent *next_entry(DIR *folder);
void remove_empty_folders(int parent);
uint64_t monotonic_ns(void);

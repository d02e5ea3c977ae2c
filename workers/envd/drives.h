/* The guest has one block device. Each of its drives is a partition of that, with no table. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#define DISK "/dev/vda"
#define DRIVES "/run/drives" /* in the system's root, with a folder for each number */

enum { ROOT_DRIVE = 1, SYSTEM_DRIVE };

/* These return an error number, or 0. */
int add_partition(unsigned number, uint64_t offset, uint64_t size);
/* In the system's root. A writable filesystem grows to fill its partition. */
int mount_drive(unsigned number, uint64_t size, bool read_only);
/* Mounts `source`, taken as a path within the system's `folder`, at `target` in the present root.
 * `made` is how many of the last parts of `target` it had to make. */
int bind_from_system(const char *folder, const char *source, char *target, uint64_t *made);

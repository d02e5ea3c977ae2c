/* From the initramfs to a usable root filesystem. */
#pragma once

#define CGROUP_ROOT "/sys/fs/cgroup"

void boot(void);

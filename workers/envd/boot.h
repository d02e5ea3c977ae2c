/* From the initramfs to a usable root filesystem. */
#pragma once

#include <stdint.h>

#define OWN_OOM_SCORE "proc/self/oom_score_adj"

/* The image's filesystem has the first `root_bytes` of the disk, and the system's follows it. */
void boot(uint64_t root_bytes);

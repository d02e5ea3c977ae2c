/* /etc/hosts, /etc/hostname and /etc/resolv.conf. As under Docker they are mounted over the
 * image's, so they are in no layer, and giving a fork its name writes nothing to its disk. */
#pragma once

#include <stdbool.h>

void mount_host_files(bool has_nic);
/* Its ancestors' names still resolve, since running programs remember them. */
void name_host(const char *name);

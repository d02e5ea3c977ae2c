/* The guest's users, read from its own /etc/passwd and /etc/group. */
#pragma once

#include <limits.h>
#include <stdbool.h>
#include <sys/types.h>

struct account {
    uid_t uid;
    gid_t gid, groups[64];
    size_t group_count;
    char name[256], home[PATH_MAX];
};

/* `spec` is USER or USER:GROUP, each a name or a number. A number needs no entry. */
bool find_account(const char *spec, struct account *account);
/* Until act_as_root(), files are opened with this account's rights, relative to its home. */
void act_as(const struct account *account);
void act_as_root(void);

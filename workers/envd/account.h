/* The guest's users, read from its own /etc/passwd and /etc/group. */
#pragma once

#include <limits.h>
#include <stdbool.h>
#include <sys/types.h>

struct account {
    uid_t uid;
    gid_t gid, groups[1024];
    size_t group_count;
    char name[256], home[PATH_MAX];
    bool privileged; /* it has root's rights over files */
};

/* `spec` is USER or USER:GROUP, each a name or a number. A number needs no entry.
 * A "+" before it makes the account privileged. */
bool find_account(const char *spec, struct account *account);
/* Empty if it has no entry. The next call overwrites it. */
const char *user_name(uid_t uid);
const char *group_name(gid_t gid);
/* Until act_as_root(), files are opened with this account's rights, relative to its home. */
void act_as(const struct account *account);
void act_as_root(void);

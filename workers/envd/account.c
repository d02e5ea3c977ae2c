#include "account.h"

#include <grp.h>
#include <linux/capability.h>
#include <pwd.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/fsuid.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "system.h"

#define NAME_MEMORY_NS 10000000

static bool parse_id(const char *text, unsigned *id) {
    if (!*text || text[strspn(text, "0123456789")]) return false;
    unsigned long long number = strtoull(text, NULL, 10);
    *id = number;
    return number < UINT_MAX;
}

/* A pipe or device in the file's place must not hang PID 1. */
static FILE *open_database(const char *path) {
    struct stat file;
    return stat(path, &file) || !S_ISREG(file.st_mode) ? NULL : fopen(path, "re");
}

static bool find_user(const char *user, struct account *account) {
    bool root = !strcmp(user, "root");
    bool numeric = parse_id(user, &account->uid), listed = false;
    FILE *file = open_database("/etc/passwd");
    for (struct passwd *entry; file && !listed && (entry = fgetpwent(file));) {
        listed = numeric ? entry->pw_uid == account->uid : !strcmp(entry->pw_name, user);
        if (!listed) continue;
        account->uid = entry->pw_uid;
        account->gid = entry->pw_gid;
        snprintf(account->name, sizeof account->name, "%s", entry->pw_name);
        snprintf(account->home, sizeof account->home, "%s", entry->pw_dir);
    }
    if (file) fclose(file);
    return listed || numeric || root;
}

/* As under Docker, the primary group is among the others too, and one that is named is the only one. */
static bool find_groups(const char *primary, struct account *account) {
    bool found = !*primary || parse_id(primary, &account->gid);
    FILE *file = open_database("/etc/group");
    account->group_count = 1;
    for (struct group *entry; file && (entry = fgetgrent(file));) {
        if (!found && !strcmp(entry->gr_name, primary)) {
            account->gid = entry->gr_gid;
            found = true;
        }
        for (char **member = entry->gr_mem; !*primary && *member; member++)
            if (!strcmp(*member, account->name) && account->group_count < COUNT(account->groups))
                account->groups[account->group_count++] = entry->gr_gid;
    }
    if (file) fclose(file);
    account->groups[0] = account->gid;
    return found;
}

bool find_account(const char *spec, struct account *account) {
    *account = (struct account){.home = "/", .privileged = *spec == '+'};
    spec += account->privileged;
    int length = strcspn(spec, ":");
    char user[sizeof account->name];
    snprintf(user, sizeof user, "%.*s", length, spec);
    return find_user(user, account) && find_groups(spec + length + !!spec[length], account);
}

struct name {
    unsigned id;
    uint64_t until_ns;
    char text[256];
};

/* A listing asks for the same few again and again. Both files have the id as their third field. */
static const char *look_up_name(const char *path, unsigned id, struct name *last) {
    if (last->id == id && monotonic_ns() < last->until_ns) return last->text;
    FILE *file = open_database(path);
    bool found = false;
    unsigned listed;
    for (char line[1024]; file && !found && fgets(line, sizeof line, file);) {
        char *password = strchr(line, ':'), *third = password ? strchr(password + 1, ':') : NULL;
        found = third && sscanf(third, ":%u", &listed) == 1 && listed == id;
        if (found) snprintf(last->text, sizeof last->text, "%.*s", (int)(password - line), line);
    }
    if (file) fclose(file);
    if (!found) *last->text = '\0';
    last->id = id;
    last->until_ns = monotonic_ns() + NAME_MEMORY_NS;
    return last->text;
}

const char *user_name(uid_t uid) {
    static struct name last;
    return look_up_name("/etc/passwd", uid, &last);
}

const char *group_name(gid_t gid) {
    static struct name last;
    return look_up_name("/etc/group", gid, &last);
}

/* Taking another user's identity for files has dropped these. */
static void regain_capabilities(void) {
    struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
    struct __user_cap_data_struct sets[_LINUX_CAPABILITY_U32S_3];
    if (syscall(SYS_capget, &header, sets)) return;
    for (size_t i = 0; i < COUNT(sets); i++) sets[i].effective = sets[i].permitted;
    syscall(SYS_capset, &header, sets);
}

void act_as(const struct account *account) {
    setgroups(account->group_count, account->groups);
    setfsgid(account->gid);
    setfsuid(account->uid);
    if (account->privileged) regain_capabilities();
    if (chdir(account->home)) return; /* one without a home stays in / */
}

void act_as_root(void) {
    setfsuid(0);
    setfsgid(0);
    setgroups(0, NULL);
    if (chdir("/")) die("/");
}

#include "entry.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#include "account.h"
#include "protocol.h"
#include "system.h"

static uint64_t nanoseconds(struct timespec time) {
    return MAX(time.tv_sec, 0) * 1000000000ull + time.tv_nsec;
}

/* A count, then names and values. Those that do not fit the limit are left out. */
static void put_user_attributes(const char *path, struct buffer *reply) {
    static char names[XATTR_LIST_MAX], value[MAX_ATTRIBUTES_BYTES];
    static struct buffer pairs;
    uint64_t count = pairs.size = 0;
    ssize_t length = path ? listxattr(path, names, sizeof names) : 0;
    for (char *name = names; name - names < length; name += strlen(name) + 1) {
        ssize_t size = strncmp(name, "user.", 5) ? -1 : getxattr(path, name, value, sizeof value);
        if (size < 0 || pairs.size + 2 * sizeof count + strlen(name) + size > sizeof value) continue;
        put_text(&pairs, name);
        put_bytes(&pairs, value, size);
        count++;
    }
    put_number(reply, count);
    put_raw(reply, pairs.data, pairs.size);
}

int put_entry(int folder, const char *name, const char *path, bool detailed, struct buffer *reply) {
    struct stat file, referent;
    char text[PATH_MAX];
    if (fstatat(folder, name, &file, AT_SYMLINK_NOFOLLOW)) return errno;
    uint64_t numbers[] = {file.st_mode, file.st_size, file.st_uid, file.st_gid,
                          nanoseconds(file.st_mtim), nanoseconds(file.st_ctim),
                          file.st_ino, file.st_dev};
    put_raw(reply, numbers, sizeof numbers);
    ssize_t length = S_ISLNK(file.st_mode) ? readlinkat(folder, name, text, sizeof text) : 0;
    put_bytes(reply, text, MAX(length, 0));

    bool resolved = detailed && length > 0 && realpath(path, text) && !stat(text, &referent);
    put_text(reply, resolved ? text : "");
    put_number(reply, resolved ? referent.st_mode : 0);
    put_text(reply, detailed ? user_name(file.st_uid) : "");
    put_text(reply, detailed ? group_name(file.st_gid) : "");
    put_user_attributes(detailed ? path : NULL, reply);
    return 0;
}

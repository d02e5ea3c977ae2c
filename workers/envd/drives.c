#include "drives.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/blkpg.h>
#include <linux/fsmap.h>
#include <linux/openat2.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "requests.h"
#include "roots.h"
#include "system.h"

#define EXT4_IOC_RESIZE_FS _IOW('f', 16, uint64_t)
#define RECORDS_A_PAGE 1024
/* MOVE_MOUNT_F_EMPTY_PATH and MOVE_MOUNT_T_SYMLINKS, which older C libraries lack */
#define MOVE_DESCRIPTOR_THROUGH_LINKS (0x04 | 0x10)

static int control(const char *path, unsigned long command, void *argument) {
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0) return errno;
    int error = ioctl(fd, command, argument) ? errno : 0;
    close(fd);
    return error;
}

int add_partition(unsigned number, uint64_t offset, uint64_t size) {
    struct blkpg_partition partition = {.start = offset, .length = size, .pno = number};
    struct blkpg_ioctl_arg addition = {BLKPG_ADD_PARTITION, 0, sizeof partition, &partition};
    return control(DISK, BLKPG, &addition);
}

int mount_drive(unsigned number, uint64_t size, bool read_only) {
    char device[32], folder[32];
    snprintf(device, sizeof device, DISK "%u", number);
    snprintf(folder, sizeof folder, DRIVES "/%u", number);
    mkdir(DRIVES, 0755);
    mkdir(folder, 0755);
    /* Reads set access times, as under Docker, but those stay in memory until a sync. */
    if (mount(device, folder, "ext4", read_only ? MS_RDONLY : MS_LAZYTIME, NULL)) return errno;
    if (read_only) return control(device, BLKROSET, &(int){true});
    struct statfs filesystem;
    if (statfs(folder, &filesystem)) return errno;
    int error = control(folder, EXT4_IOC_RESIZE_FS, &(uint64_t){size / filesystem.f_bsize});
    /* Linux cannot grow one with sparse_super2, which overlaybd's converter makes. */
    if (error && error != EOPNOTSUPP) return error;
    /* Unwritten blocks read as zeros. Had this been set, growing would have written them. */
    return mount(NULL, folder, NULL, MS_REMOUNT | MS_LAZYTIME, "noinit_itable") ? errno : 0;
}

static int clone_from_system(const char *folder, const char *source) {
    int origin = visit_system(), top = open(folder, O_PATH | O_CLOEXEC);
    struct open_how how = {.flags = O_PATH | O_CLOEXEC, .resolve = RESOLVE_IN_ROOT};
    int found = top < 0 ? -1 : syscall(SYS_openat2, top, source, &how, sizeof how);
    int flags = CLONE_ONE_MOUNT | O_CLOEXEC | AT_EMPTY_PATH;
    int tree = found < 0 ? -1 : syscall(SYS_open_tree, found, "", flags);
    if (found >= 0) close(found);
    if (top >= 0) close(top);
    end_visit(origin);
    return tree;
}

static int make_if_missing(const char *path, bool is_folder, uint64_t *made) {
    if (is_folder ? mkdir(path, 0755) : mknod(path, S_IFREG | 0644, 0))
        return errno == EEXIST ? 0 : errno;
    ++*made;
    return 0;
}

static int make_mount_point(char *path, bool is_folder, uint64_t *made) {
    int error = 0;
    for (char *slash = path; !error && (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = '\0';
        error = make_if_missing(path, true, made);
    }
    if ((error = error ?: make_if_missing(path, is_folder, made))) return error;
    struct stat there;
    if (stat(path, &there)) return errno;
    return S_ISDIR(there.st_mode) == is_folder ? 0 : is_folder ? ENOTDIR : EISDIR;
}

int bind_from_system(const char *folder, const char *source, char *target, uint64_t *made) {
    int tree = clone_from_system(folder, source);
    if (tree < 0) return errno;
    struct stat top;
    int error = fstat(tree, &top) ? errno : make_mount_point(target, S_ISDIR(top.st_mode), made);
    if (!error && syscall(SYS_move_mount, tree, "", AT_FDCWD, target, MOVE_DESCRIPTOR_THROUGH_LINKS))
        error = errno;
    close(tree);
    return error;
}

int add_drive(struct request *request, struct buffer *reply) {
    (void)reply;
    unsigned number = take_number(request);
    uint64_t offset = take_number(request), size = take_number(request);
    bool read_only = take_number(request);
    if (request->malformed) return EPROTO;
    int origin = visit_system();
    int error = add_partition(number, offset, size) ?: mount_drive(number, size, read_only);
    end_visit(origin);
    return error;
}

/* Replies with how many parts of the target it made. */
int bind_drive(struct request *request, struct buffer *reply) {
    char folder[32];
    snprintf(folder, sizeof folder, DRIVES "/%u", (unsigned)take_number(request));
    const char *source = take_text(request);
    char *target = take_text(request);
    if (request->malformed || *target != '/') return EPROTO;
    uint64_t made = 0;
    int error = bind_from_system(folder, source, target, &made);
    put_number(reply, made);
    return error;
}

/* It also removes the parts that were made for the mount, unless something else is now in them. */
int unbind_drive(struct request *request, struct buffer *reply) {
    (void)reply;
    char *target = take_text(request);
    uint64_t made = take_number(request);
    if (request->malformed || *target != '/') return EPROTO;
    if (umount2(target, MNT_DETACH)) return errno;
    while (made-- && *target && !remove(target)) *strrchr(target, '/') = '\0';
    return 0;
}

static void put_free_ranges(const struct fsmap_head *map, struct buffer *reply) {
    const struct fsmap *end = map->fmh_recs + map->fmh_entries;
    uint64_t next = 0;
    for (const struct fsmap *record = map->fmh_recs; record < end; record++)
        next = record->fmr_flags & FMR_OF_LAST ? 0 : MAX(next, record->fmr_physical + record->fmr_length);
    put_number(reply, next);
    for (const struct fsmap *record = map->fmh_recs; record < end; record++) {
        if (!(record->fmr_flags & FMR_OF_SPECIAL_OWNER) || record->fmr_owner != FMR_OWN_FREE) continue;
        put_number(reply, record->fmr_physical);
        put_number(reply, record->fmr_length);
    }
}

/* Replies with the byte at which to go on, or 0, and then each free range's offset and size. */
int list_free(struct request *request, struct buffer *reply) {
    char folder[32];
    snprintf(folder, sizeof folder, "." DRIVES "/%u", (unsigned)take_number(request));
    uint64_t from = take_number(request);
    if (request->malformed) return EPROTO;
    int fd = openat(system_root, folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (fd < 0) return errno;
    struct stat top;
    int error = fstat(fd, &top) ? errno : 0;
    struct fsmap_head *map = allocate(fsmap_sizeof(RECORDS_A_PAGE));
    map->fmh_count = RECORDS_A_PAGE;
    map->fmh_keys[0] = (struct fsmap){.fmr_device = top.st_dev, .fmr_physical = from};
    map->fmh_keys[1] = (struct fsmap){top.st_dev, UINT32_MAX, UINT64_MAX, UINT64_MAX, UINT64_MAX, 0, {0}};
    if (!error && ioctl(fd, FS_IOC_GETFSMAP, map)) error = errno;
    if (!error) put_free_ranges(map, reply);
    free(map);
    close(fd);
    return error;
}

/* Volumes as the files of one flat folder, served straight from /dev/fuse.
 *
 * Any number of threads may run `fuse_serve`. They answer all that the node's own files can, and
 * pass each other request down a pipe to blockserver/fuse.py, which fetches what is missing.
 */
#include "volume.h"

#include <errno.h>
#include <linux/fuse.h>
#include <pthread.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#define SLOTS 65536
#define CPUS 64 /* those beyond share */
#define FOR_EVER (1 << 30)       /* seconds for which the kernel may cache a name or attributes */
#define PARALLEL_WRITES (1 << 6) /* FOPEN_PARALLEL_DIRECT_WRITES, which older headers lack */
#define BACKGROUND_REQUESTS 8192 /* parked ones count, and must leave room for the others */

/* A file's name is its inode number, and neither is ever reused, so no cache goes stale. */
struct export {
    pthread_rwlock_t lock;
    uint64_t inode;
    struct volume *volume;
    atomic_uint owner;
};

struct folder {
    int device, misses;
    struct export exports[SLOTS]; /* by inode, modulo their number */
    atomic_bool is_lent[CPUS];
    char buffers[CPUS][MAX_BLOCKS * BLOCK];
};

struct miss {
    uint64_t request, inode, offset, size, thread;
    char *data; /* of a write. Its receiver frees it. */
};

struct request {
    struct folder *folder;
    struct fuse_in_header *header;
    void *body;
    char *blocks;
};

struct folder *fuse_new(int device, int misses) {
    struct folder *folder = calloc(1, sizeof *folder); /* a lock of zeros is a valid one */
    if (folder)
        folder->device = device, folder->misses = misses;
    return folder;
}

/* For a folder, and a miss's data. Python's own `free` could be another allocator's. */
void fuse_free(void *allocated) { free(allocated); }

/* With NULL it removes the file, and on return no thread is using its volume. */
void fuse_export(struct folder *folder, uint64_t inode, struct volume *volume) {
    struct export *export = &folder->exports[inode % SLOTS];
    pthread_rwlock_wrlock(&export->lock);
    export->inode = volume ? inode : 0;
    export->volume = volume;
    export->owner = geteuid();
    pthread_rwlock_unlock(&export->lock);
}

static void reply(struct request *request, int error, const void *body, size_t size) {
    struct fuse_out_header header = {sizeof header + size, -error, request->header->unique};
    struct iovec parts[] = {{&header, sizeof header}, {(void *)body, size}};
    if (writev(request->folder->device, parts, 2) < 0)
        return; /* the kernel has given up on it */
}

#define REPLY(request, type, ...) reply(request, 0, &(type){__VA_ARGS__}, sizeof(type))

static void refuse(struct request *request, int error) { reply(request, error, NULL, 0); }

static void pass_on(struct request *request, uint64_t offset, uint64_t size, const char *data) {
    struct fuse_in_header *header = request->header;
    struct miss miss = {header->unique, header->nodeid, offset, size, header->pid, NULL};
    if (data && !(miss.data = malloc(size)))
        abort(); /* an error would pass for the guest's own */
    if (data)
        memcpy(miss.data, data, size);
    if (write(request->folder->misses, &miss, sizeof miss) != sizeof miss) {
        free(miss.data); /* we are closing */
        refuse(request, EIO);
    }
}

static void read_file(struct request *request, struct volume *volume) {
    struct fuse_read_in *in = request->body;
    uint64_t whole = volume_size(volume), offset = in->offset < whole ? in->offset : whole;
    uint64_t size = in->size < whole - offset ? in->size : whole - offset;
    uint64_t skip = offset % BLOCK, rounded = (skip + size + BLOCK - 1) / BLOCK * BLOCK;
    struct gap gaps[MAX_BLOCKS];
    /* Threads are woken in turn, so a thread's own buffer has left the cache. Its CPU's has not. */
    struct folder *folder = request->folder;
    unsigned cpu = (unsigned)sched_getcpu() % CPUS;
    bool has_borrowed = !atomic_exchange(&folder->is_lent[cpu], true);
    char *blocks = has_borrowed ? folder->buffers[cpu] : request->blocks;
    if (volume_read(volume, blocks, offset - skip, rounded, gaps))
        pass_on(request, offset, size, NULL);
    else
        reply(request, 0, blocks + skip, size);
    if (has_borrowed)
        folder->is_lent[cpu] = false;
}

static void write_file(struct request *request, struct volume *volume) {
    struct fuse_write_in *in = request->body;
    const char *data = (char *)(in + 1);
    if (volume_write(volume, data, in->offset, in->size))
        pass_on(request, in->offset, in->size, data);
    else
        REPLY(request, struct fuse_write_out, .size = in->size);
}

static struct fuse_attr attributes(struct export *export) {
    struct fuse_attr attr = {.nlink = 1, .gid = getegid(), .blksize = BLOCK};
    attr.ino = export ? export->inode : FUSE_ROOT_ID;
    attr.size = export ? volume_size(export->volume) : 0;
    attr.mode = export ? S_IFREG | 0600 : S_IFDIR | 0755;
    attr.uid = export ? export->owner : geteuid();
    return attr;
}

static void describe(struct request *request, struct export *export) {
    REPLY(request, struct fuse_attr_out, .attr_valid = FOR_EVER, .attr = attributes(export));
}

static void answer_for(struct request *request, struct export *export) {
    struct fuse_setattr_in *change = request->body;
    switch (request->header->opcode) {
    case FUSE_READ:
        return read_file(request, export->volume);
    case FUSE_WRITE:
        return write_file(request, export->volume);
    case FUSE_LOOKUP:
        return REPLY(request, struct fuse_entry_out, .nodeid = export->inode,
                     .entry_valid = FOR_EVER, .attr_valid = FOR_EVER, .attr = attributes(export));
    case FUSE_OPEN: /* A disk is uncached. Memory is cached, once for all who map it. */
        return REPLY(request, struct fuse_open_out,
                     .open_flags = volume_is_writable(export->volume)
                                       ? FOPEN_DIRECT_IO | PARALLEL_WRITES
                                       : FOPEN_KEEP_CACHE);
    case FUSE_SETATTR:
        if (!(change->valid & FATTR_UID))
            return refuse(request, EPERM);
        export->owner = change->uid;
    }
    describe(request, export);
}

static void answer_for_inode(struct request *request, uint64_t inode) {
    struct export *export = &request->folder->exports[inode % SLOTS];
    pthread_rwlock_rdlock(&export->lock);
    if (export->volume && export->inode == inode)
        answer_for(request, export);
    else
        refuse(request, ENOENT);
    pthread_rwlock_unlock(&export->lock);
}

static void greet(struct request *request) {
    struct fuse_init_in *in = request->body;
    uint32_t wanted = FUSE_ASYNC_READ | FUSE_ASYNC_DIO | FUSE_BIG_WRITES | FUSE_MAX_PAGES;
    REPLY(request, struct fuse_init_out, .major = 7, .minor = 31, .flags = in->flags & wanted,
          .max_readahead = in->max_readahead, .max_write = MAX_READ, .time_gran = 1,
          .max_pages = MAX_READ / getpagesize(), .max_background = BACKGROUND_REQUESTS,
          .congestion_threshold = BACKGROUND_REQUESTS);
}

static void answer(struct request *request) {
    uint64_t inode = request->header->nodeid;
    switch (request->header->opcode) {
    case FUSE_GETATTR:
        return inode == FUSE_ROOT_ID ? describe(request, NULL) : answer_for_inode(request, inode);
    case FUSE_READ:
    case FUSE_WRITE:
    case FUSE_OPEN:
    case FUSE_SETATTR:
        return answer_for_inode(request, inode);
    case FUSE_LOOKUP:
        return answer_for_inode(request, strtoull(request->body, NULL, 10));
    case FUSE_INIT:
        return greet(request);
    case FUSE_STATFS:
        return REPLY(request, struct fuse_statfs_out,
                     .st = {.bsize = BLOCK, .frsize = BLOCK, .namelen = 255});
    case FUSE_OPENDIR:
        return REPLY(request, struct fuse_open_out, 0);
    case FUSE_READDIR: /* It lists as empty, so that du and backups do not read whole guests. */
    case FUSE_RELEASEDIR:
    case FUSE_RELEASE:
        return reply(request, 0, NULL, 0);
    case FUSE_FORGET:
    case FUSE_BATCH_FORGET:
    case FUSE_INTERRUPT:
        return;
    }
    refuse(request, ENOSYS); /* The kernel stops asking, which suits fsync: tops are not durable. */
}

/* Returns 0 once the folder is unmounted, or -errno. */
int fuse_serve(struct folder *folder) {
    /* A request is not needed once its read has begun, but for its first block. */
    size_t size = BLOCK + MAX_BLOCKS * BLOCK;
    char *buffer = aligned_alloc(BLOCK, size);
    if (!buffer)
        return -ENOMEM;
    struct fuse_in_header *header = (void *)buffer;
    struct request request = {folder, header, header + 1, buffer + BLOCK};
    int error = 0;
    while (!error || error == EINTR || error == ENOENT) {
        error = read(folder->device, buffer, size) < 0 ? errno : 0;
        if (!error)
            answer(&request);
    }
    free(buffer);
    return error == ENODEV || error == ECONNABORTED ? 0 : -error;
}

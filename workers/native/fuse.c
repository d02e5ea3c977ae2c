/* Volumes as the files of one flat folder, served straight from /dev/fuse.
 *
 * Threads answer all that the node's own files can, and pass each other request down a pipe to
 * blockserver/fuse.py, which fetches what is missing.
 *
 * Waking a thread costs more than a read, so there is one listener for each CPU, and it puts off a
 * read that has to wait for the host's disk. Reserves step in while the listeners fall behind.
 */
#include "volume.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/fuse.h>
#include <poll.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#define SLOTS 65536
#define BUFFER_BYTES (2 << 20)   /* a huge page, which the kernel pins and copies more quickly */
#define NEW_FOR_EACH_PUT_OFF 16  /* the most requests that a thread takes ahead of those put off */
#define BEHIND_MICROSECONDS 1000
#define READ_REQUEST_BYTES (sizeof(struct fuse_in_header) + sizeof(struct fuse_read_in))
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
    int device, misses, epoll;
    int later[2]; /* a pipe of the reads that were put off, which any thread may take up */
    atomic_int put_off;
    pthread_mutex_t watch; /* held by the next reserve to step in */
    atomic_bool has_caught_up, has_taken_up;
    struct export exports[SLOTS]; /* by inode, modulo their number */
};

struct miss {
    uint64_t request, opcode, inode, offset, size, thread;
    char *data; /* of a write. Its receiver frees it. */
};

struct request {
    struct folder *folder;
    struct fuse_in_header *header;
    void *body;
    char *blocks;
    bool may_wait;
};

/* The next request wakes one listener: the last to have waited, whose buffer is still cached. */
static int arm(struct folder *folder, int change) {
    struct epoll_event once = {.events = EPOLLIN | EPOLLONESHOT};
    return epoll_ctl(folder->epoll, change, folder->device, &once);
}

struct folder *fuse_new(int device, int misses, int epoll, int from_later, int to_later) {
    struct folder *folder = calloc(1, sizeof *folder); /* a lock of zeros is a valid one */
    if (!folder)
        return NULL;
    folder->device = device, folder->misses = misses, folder->epoll = epoll;
    folder->later[0] = from_later, folder->later[1] = to_later;
    if (!fcntl(device, F_SETFL, O_NONBLOCK) && !arm(folder, EPOLL_CTL_ADD))
        return folder;
    free(folder);
    return NULL;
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
    struct miss miss = {header->unique, header->opcode, header->nodeid, offset, size, header->pid, NULL};
    if (data && !(miss.data = malloc(size)))
        abort(); /* an error would pass for the guest's own */
    if (data)
        memcpy(miss.data, data, size);
    if (write(request->folder->misses, &miss, sizeof miss) != sizeof miss) {
        free(miss.data); /* we are closing */
        refuse(request, EIO);
    }
}

static bool put_off(struct request *request) {
    if (write(request->folder->later[1], request->header, READ_REQUEST_BYTES) < 0)
        return false;
    request->folder->put_off++;
    return true;
}

static bool take_up(struct request *request) {
    struct folder *folder = request->folder;
    if (!folder->put_off || read(folder->later[0], request->header, READ_REQUEST_BYTES) < 0)
        return false;
    folder->put_off--;
    return folder->has_taken_up = request->may_wait = true;
}

static void read_file(struct request *request, struct volume *volume) {
    struct fuse_read_in *in = request->body;
    uint64_t whole = volume_size(volume), offset = in->offset < whole ? in->offset : whole;
    uint64_t size = in->size < whole - offset ? in->size : whole - offset;
    uint64_t skip = offset % BLOCK, rounded = (skip + size + BLOCK - 1) / BLOCK * BLOCK;
    struct gap gaps[MAX_BLOCKS];
    int flags = request->may_wait ? 0 : RWF_NOWAIT;
    if (!volume_read(volume, request->blocks, offset - skip, rounded, gaps, flags))
        reply(request, 0, request->blocks + skip, size);
    else if (request->may_wait)
        pass_on(request, offset, size, NULL);
    else if (!put_off(request))
        request->may_wait = true, read_file(request, volume);
}

static void write_file(struct request *request, struct volume *volume) {
    struct fuse_write_in *in = request->body;
    const char *data = (char *)(in + 1);
    if (volume_write(volume, data, in->offset, in->size))
        pass_on(request, in->offset, in->size, data);
    else
        REPLY(request, struct fuse_write_out, .size = in->size);
}

/* QEMU punches a hole for its guest's discards, and for its requests to write zeros. */
static void discard(struct request *request, struct volume *volume) {
    struct fuse_fallocate_in *in = request->body;
    if (in->mode != (FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE))
        refuse(request, EOPNOTSUPP);
    else if (volume_discard(volume, in->offset, in->length, false))
        pass_on(request, in->offset, in->length, NULL);
    else
        reply(request, 0, NULL, 0);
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
    case FUSE_FALLOCATE:
        return discard(request, export->volume);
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
    case FUSE_FALLOCATE:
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

/* A new one, or else one that was put off. Returns why there is none. */
static int take_request(struct request *request) {
    struct folder *folder = request->folder;
    request->may_wait = false;
    while (read(folder->device, request->header, BLOCK + MAX_READ) < 0) {
        if (errno == EINTR || errno == ENOENT)
            continue;
        if (errno != EAGAIN)
            return errno;
        if (!folder->has_caught_up)
            folder->has_caught_up = true;
        return take_up(request) ? 0 : EAGAIN;
    }
    return 0;
}

/* From a request that has been taken, until none is left. */
static int catch_up(struct request *request) {
    int error = 0;
    for (unsigned turn = 1; !error; turn++) {
        answer(request);
        if (turn % NEW_FOR_EACH_PUT_OFF || !take_up(request))
            error = take_request(request);
    }
    return error;
}

static void await_backlog(struct folder *folder) {
    struct pollfd waiting[] = {{folder->device, POLLIN, 0}, {folder->later[0], POLLIN, 0}};
    pthread_mutex_lock(&folder->watch);
    do {
        poll(waiting, 2, -1);
        folder->has_caught_up = folder->has_taken_up = false;
        usleep(BEHIND_MICROSECONDS);
        poll(waiting, 2, 0);
    } while (!(waiting[0].revents && !folder->has_caught_up) &&
             !(waiting[1].revents && !folder->has_taken_up));
    pthread_mutex_unlock(&folder->watch);
}

/* Returns 0 once the folder is unmounted, or -errno. */
int fuse_serve(struct folder *folder, bool is_listener) {
    char *buffer = aligned_alloc(BUFFER_BYTES, BUFFER_BYTES);
    if (!buffer)
        return -ENOMEM;
    madvise(buffer, BUFFER_BYTES, MADV_HUGEPAGE);
    char *blocks = buffer + BLOCK; /* where a write's data arrives, and a read's is put */
    struct fuse_in_header *header = (void *)(blocks - sizeof(struct fuse_write_in) - sizeof *header);
    struct request request = {folder, header, header + 1, blocks, false};
    int error = EAGAIN;
    while (error == EAGAIN) {
        if (is_listener)
            epoll_wait(folder->epoll, &(struct epoll_event){0}, 1, -1);
        else
            await_backlog(folder);
        error = take_request(&request);
        if (is_listener)
            arm(folder, EPOLL_CTL_MOD);
        error = error ?: catch_up(&request);
    }
    free(buffer);
    return error == ENODEV || error == ECONNABORTED ? 0 : -error;
}

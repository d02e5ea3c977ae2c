#include "volume.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <unistd.h>

/* A sparse file, made at the first write, with each block at its own offset. */
struct top {
    int file, direct_file;
    atomic_ullong *written, *discarded; /* a block that is both has been written since */
};

struct volume {
    pthread_rwlock_t lock;
    int64_t size;
    const struct chain *chain;
    char *top_path;
    bool direct;
    atomic_bool defers_writes;
    struct top top;
    atomic_ullong *reads;
    atomic_llong reads_left;
    atomic_ullong *writes;
};

static bool has_bit(const atomic_ullong *bits, int64_t block) {
    return bits && bits[block / 64] >> block % 64 & 1;
}

static void set_bits(atomic_ullong *bits, int64_t offset, int64_t size) {
    for (int64_t block = offset / BLOCK; block * BLOCK < offset + size; block++)
        if (!has_bit(bits, block))
            bits[block / 64] |= 1ULL << block % 64;
}

/* The first block from `block` on whose bit is `value`, or else `end`. */
static int64_t find_bit(const atomic_ullong *bits, bool value, int64_t block, int64_t end) {
    if (!bits)
        return value ? end : block;
    while (block < end && has_bit(bits, block) != value)
        block = bits[block / 64] == (value ? 0 : ~0ULL) ? (block | 63) + 1 : block + 1;
    return MIN(block, end);
}

static size_t bitmap_bytes(const struct volume *volume) {
    return (volume->size / BLOCK / 64 + 1) * sizeof(atomic_ullong);
}

struct volume *volume_new(int64_t size, const char *top, bool direct) {
    struct volume *volume = calloc(1, sizeof *volume);
    if (!volume || (top && !(volume->top_path = strdup(top)))) {
        free(volume);
        return NULL;
    }
    volume->lock = (pthread_rwlock_t)PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP;
    volume->size = size;
    volume->direct = direct;
    return volume;
}

void volume_free(struct volume *volume) {
    volume_forget_top(volume);
    free(volume->top_path);
    free(volume);
}

int64_t volume_size(const struct volume *volume) { return volume->size; }
bool volume_is_writable(const struct volume *volume) { return volume->top_path; }
void volume_lock(struct volume *volume) { pthread_rwlock_wrlock(&volume->lock); }
void volume_unlock(struct volume *volume) { pthread_rwlock_unlock(&volume->lock); }
void volume_set_chain(struct volume *volume, const struct chain *chain) { volume->chain = chain; }
const atomic_ullong *volume_written(const struct volume *volume) { return volume->top.written; }
const atomic_ullong *volume_discarded(const struct volume *volume) { return volume->top.discarded; }
void volume_watch(struct volume *volume, atomic_ullong *writes) { volume->writes = writes; }
void volume_defer_writes(struct volume *volume, bool defer) { volume->defers_writes = defer; }

void volume_record(struct volume *volume, atomic_ullong *reads, int64_t most) {
    volume->reads = reads;
    volume->reads_left = most;
}

void volume_forget_top(struct volume *volume) {
    struct top *top = &volume->top;
    if (!top->written)
        return;
    munmap(top->written, 2 * bitmap_bytes(volume));
    close(top->file);
    if (top->direct_file >= 0)
        close(top->direct_file);
    *top = (struct top){0};
}

static int make_top(struct volume *volume) {
    struct top *top = &volume->top;
    if (top->written)
        return 0;
    atomic_ullong *written = mmap(NULL, 2 * bitmap_bytes(volume), PROT_READ | PROT_WRITE,
                                  MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (written == MAP_FAILED)
        return -errno;
    if ((top->file = open(volume->top_path, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600)) < 0) {
        int error = errno;
        munmap(written, 2 * bitmap_bytes(volume));
        return -error;
    }
    /* Not every filesystem has it. */
    top->direct_file = volume->direct ? open(volume->top_path, O_RDWR | O_DIRECT | O_CLOEXEC) : -1;
    top->discarded = written + bitmap_bytes(volume) / sizeof *written;
    top->written = written;
    return 0;
}

static int top_file_for(const struct top *top, const char *buffer, int64_t offset, int64_t size) {
    bool is_aligned = !(((uintptr_t)buffer | offset | size) % BLOCK);
    return top->direct_file >= 0 && is_aligned ? top->direct_file : top->file;
}

static int write_top(struct top *top, const char *data, int64_t offset, int64_t size) {
    int file = top_file_for(top, data, offset, size);
    for (int64_t done = 0; done < size;) {
        ssize_t count = pwrite(file, data + done, size - done, offset + done);
        if (count < 0)
            return -errno;
        done += count;
    }
    set_bits(top->written, offset, size);
    return 0;
}

static int read_chain(const struct chain *chain, char *into, int64_t offset, int64_t end,
                      struct gap *gaps, int flags) {
    int count = 0;
    for (int64_t run = find_run(chain->edges, chain->runs, offset / BLOCK); offset < end; run++) {
        int64_t run_end = run + 1 < chain->runs ? chain->edges[run + 1] * BLOCK : end;
        int64_t size = (run_end < end ? run_end : end) - offset;
        int32_t owner = chain->owners[run];
        if (owner < 0)
            memset(into, 0, size);
        else if (!layer_read(chain->layers[owner], into, offset - chain->origins[owner], size, flags))
            gaps[count++] = (struct gap){owner, offset, size};
        into += size, offset += size;
    }
    return count;
}

enum source { CHAIN, ZEROS, TOP };

static enum source source_of(const struct top *top, int64_t block) {
    return has_bit(top->written, block) ? TOP : has_bit(top->discarded, block) ? ZEROS : CHAIN;
}

static int read_locked(struct volume *volume, char *into, int64_t offset, int64_t end,
                       struct gap *gaps, int flags) {
    struct top *top = &volume->top;
    int count = 0;
    while (offset < end) {
        enum source source = source_of(top, offset / BLOCK);
        int64_t size = BLOCK;
        while (offset + size < end && source_of(top, (offset + size) / BLOCK) == source)
            size += BLOCK;
        if (source == CHAIN)
            count += read_chain(volume->chain, into, offset, offset + size, gaps + count, flags);
        else if (source == ZEROS)
            memset(into, 0, size);
        else if (!read_fully(top_file_for(top, into, offset, size), into, offset, size, flags))
            return -errno;
        into += size, offset += size;
    }
    return count;
}

static bool is_within(const struct volume *volume, int64_t offset, int64_t size) {
    return offset >= 0 && size >= 0 && size <= MAX_BLOCKS * BLOCK && offset <= volume->size - size;
}

int volume_read(struct volume *volume, char *into, int64_t offset, int64_t size, struct gap *gaps,
                int flags) {
    if (!is_within(volume, offset, size) || (offset | size) % BLOCK)
        return -EINVAL;
    pthread_rwlock_rdlock(&volume->lock);
    int result = volume->chain ? read_locked(volume, into, offset, offset + size, gaps, flags) : -ENODEV;
    if ((!result || !flags) && volume->reads && volume->reads_left > 0) {
        volume->reads_left -= size / BLOCK;
        set_bits(volume->reads, offset, size);
    }
    volume_unlock(volume);
    return result;
}

static int write_locked(struct volume *volume, const char *data, int64_t offset, int64_t size) {
    int64_t edges[] = {offset, offset + size};
    for (int i = 0; i < 2; i++)
        if (edges[i] % BLOCK && !has_bit(volume->top.written, edges[i] / BLOCK))
            return -EAGAIN;
    if (volume->writes)
        set_bits(volume->writes, offset, size);
    return make_top(volume) ?: write_top(&volume->top, data, offset, size);
}

int volume_write(struct volume *volume, const char *data, int64_t offset, int64_t size) {
    if (!volume->top_path)
        return -EROFS;
    if (!is_within(volume, offset, size))
        return -ENOSPC;
    if (volume->defers_writes)
        return -EDQUOT;
    pthread_rwlock_rdlock(&volume->lock);
    if (!volume->top.written) { /* only one may make it */
        volume_unlock(volume);
        volume_lock(volume);
    }
    int result = volume->chain ? write_locked(volume, data, offset, size) : -ENODEV;
    volume_unlock(volume);
    return result;
}

int volume_copy_up(struct volume *volume, const char *block, int64_t offset) {
    volume_lock(volume);
    bool is_overwritten = has_bit(volume->top.written, offset / BLOCK);
    int result = is_overwritten ? 0 : write_locked(volume, block, offset, BLOCK);
    volume_unlock(volume);
    return result;
}

static int hide_in_chain(struct volume *volume, int64_t block, int64_t end) {
    const struct chain *chain = volume->chain;
    for (int64_t run = find_run(chain->edges, chain->runs, block); block < end; run++) {
        int64_t run_end = run + 1 < chain->runs ? MIN(chain->edges[run + 1], end) : end;
        if (chain->owners[run] >= 0) {
            int error = make_top(volume);
            if (error)
                return error;
            set_bits(volume->top.discarded, block * BLOCK, (run_end - block) * BLOCK);
        }
        block = run_end;
    }
    return 0;
}

/* If the filesystem cannot punch holes, the blocks still stay out of the layer. */
static void remove_from_top(struct top *top, int64_t block, int64_t end) {
    while ((block = find_bit(top->written, true, block, end)) < end) {
        int64_t run_end = find_bit(top->written, false, block, end);
        fallocate(top->file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, block * BLOCK,
                  (run_end - block) * BLOCK);
        for (; block < run_end; block++)
            top->written[block / 64] &= ~(1ULL << block % 64);
    }
}

int volume_discard(struct volume *volume, int64_t offset, int64_t size, bool spare_watched) {
    if (!volume->top_path)
        return -EROFS;
    if (offset < 0 || size < 0 || offset > volume->size - size || (offset | size) % BLOCK)
        return -EINVAL;
    volume_lock(volume);
    const atomic_ullong *spared = spare_watched ? volume->writes : NULL;
    int64_t block = offset / BLOCK, end = block + size / BLOCK;
    int error = volume->chain ? 0 : -ENODEV;
    while (!error && (block = find_bit(spared, false, block, end)) < end) {
        int64_t run_end = find_bit(spared, true, block, end);
        if (!(error = hide_in_chain(volume, block, run_end)))
            remove_from_top(&volume->top, block, run_end);
        block = run_end;
    }
    volume_unlock(volume);
    return error;
}

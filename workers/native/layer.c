#include "layer.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/uio.h>
#include <unistd.h>

#define DIGEST_BYTES 32
#define LANES 4
#define BATCH 16
#define CHECKED_BYTES (128 << 10)

typedef uint64_t words __attribute__((vector_size(16)));

/* Guests share layers, so nothing here takes a lock. A field is set once, and never unset. */
struct layer {
    const int64_t *starts, *places;
    int64_t runs, blocks;
    atomic_int file;
    atomic_bool file_is_checked;
    _Atomic(const uint8_t *) chunks;
    int64_t chunk_stride, chunk_bytes;
    int folder;
    atomic_uchar *chunks_read;
    atomic_llong hits;
    atomic_uint checksums[]; /* by place, and 0 until the block is trusted */
};

struct layer *layer_new(const int64_t *starts, const int64_t *places, int64_t runs, int64_t blocks) {
    struct layer *layer = calloc(1, sizeof *layer + blocks * sizeof *layer->checksums);
    if (layer)
        *layer = (struct layer){starts, places, runs, blocks, .file = -1};
    return layer;
}

void layer_free(struct layer *layer) {
    if (layer->file >= 0)
        close(layer->file);
    free(layer);
}

void layer_set_file(struct layer *layer, int file) { layer->file = file; }
int64_t layer_take_hits(struct layer *layer) { return atomic_exchange(&layer->hits, 0); }

void layer_set_chunks(struct layer *layer, const uint8_t *chunks, int64_t stride,
                      int64_t chunk_bytes, int folder, atomic_uchar *read) {
    layer->chunk_stride = stride, layer->chunk_bytes = chunk_bytes;
    layer->folder = folder, layer->chunks_read = read;
    layer->chunks = chunks; /* last, as readers look at it first */
}

int64_t find_run(const int64_t *sorted, int64_t count, int64_t value) {
    int64_t low = 0;
    while (count > 1) {
        int64_t half = count / 2;
        low += sorted[low + half] <= value ? half : 0;
        count -= half;
    }
    return low;
}

bool read_fully(int file, char *into, int64_t offset, int64_t size, int flags) {
    while (size) {
        ssize_t count = preadv2(file, &(struct iovec){into, size}, 1, offset, flags);
        if (count < 0 && flags && errno == EOPNOTSUPP)
            return read_fully(file, into, offset, size, 0);
        if (count <= 0 && flags) /* older kernels have not set the disk going */
            posix_fadvise(file, offset, size, POSIX_FADV_WILLNEED);
        if (count <= 0) {
            errno = count ? errno : ENODATA;
            return false;
        }
        into += count, offset += count, size -= count;
    }
    return true;
}

/* Fletcher's sums, side by side. It is against rot, never leaves this process, and is never 0. */
static uint32_t checksum(const char *block) {
    words sums[LANES] = {0}, weighted[LANES] = {0};
    for (const char *end = block + BLOCK; block < end; block += sizeof sums) {
#pragma GCC unroll 4
        for (int lane = 0; lane < LANES; lane++) {
            words next;
            memcpy(&next, block + lane * sizeof next, sizeof next);
            sums[lane] += next;
            weighted[lane] += sums[lane] ^ sums[lane] >> 29;
        }
    }
    uint64_t mixed = 0;
    for (int lane = 0; lane < LANES; lane++) {
        uint64_t parts[] = {sums[lane][0], sums[lane][1], weighted[lane][0], weighted[lane][1]};
        for (int part = 0; part < 4; part++)
            mixed = (mixed ^ mixed >> 32 ^ parts[part]) * 0x9e3779b97f4a7c15;
    }
    return mixed >> 32 ?: 1;
}

void layer_trust(struct layer *layer, const char *blocks, int64_t place, int64_t count) {
    for (int64_t i = 0; i < count; i++)
        atomic_store_explicit(&layer->checksums[place + i], checksum(blocks + i * BLOCK),
                              memory_order_relaxed);
}

static bool is_sound(struct layer *layer, const char *blocks, int64_t place, int64_t size) {
    for (int64_t i = 0; i < size / BLOCK; i++)
        if (layer->checksums[place + i] != checksum(blocks + i * BLOCK))
            return false;
    return true;
}

bool layer_check_file(struct layer *layer) {
    char batch[BATCH * BLOCK];
    for (int64_t run = 0; run < layer->runs; run++) {
        int64_t end = run + 1 < layer->runs ? layer->places[run + 1] : layer->blocks;
        for (int64_t place = layer->places[run]; place < end; place += BATCH) {
            int64_t block = layer->starts[run] + place - layer->places[run];
            int64_t count = end - place < BATCH ? end - place : BATCH;
            if (!read_fully(layer->file, batch, block * BLOCK, count * BLOCK, 0))
                return false;
            if (!layer->file_is_checked)
                layer_trust(layer, batch, place, count);
            else if (!is_sound(layer, batch, place, count * BLOCK))
                return false;
        }
    }
    layer->file_is_checked = true;
    return true;
}

static int64_t place_of(const struct layer *layer, int64_t offset) {
    int64_t block = offset / BLOCK, run = find_run(layer->starts, layer->runs, block);
    return layer->places[run] + block - layer->starts[run];
}

static bool read_chunk(int folder, const uint8_t *digest, char *into, int64_t skip, int64_t size,
                       int flags) {
    char name[2 * DIGEST_BYTES + 1] = {0};
    for (int i = 0; i < 2 * DIGEST_BYTES; i++)
        name[i] = "0123456789abcdef"[digest[i / 2] >> (i % 2 ? 0 : 4) & 15];
    int file = openat(folder, name, O_RDONLY | O_CLOEXEC);
    if (file < 0)
        return false;
    bool is_read = read_fully(file, into, skip, size, flags);
    close(file);
    return is_read;
}

static bool read_chunks(struct layer *layer, char *into, int64_t place, int64_t size, int flags) {
    const uint8_t *chunks = layer->chunks;
    while (chunks && size) {
        int64_t index = place * BLOCK / layer->chunk_bytes, skip = place * BLOCK % layer->chunk_bytes;
        int64_t part = size < layer->chunk_bytes - skip ? size : layer->chunk_bytes - skip;
        const uint8_t *digest = chunks + index * layer->chunk_stride;
        if (!layer->checksums[place] || !read_chunk(layer->folder, digest, into, skip, part, flags) ||
            !is_sound(layer, into, place, part))
            return false;
        atomic_store_explicit(&layer->chunks_read[index], 1, memory_order_relaxed);
        into += part, place += part / BLOCK, size -= part;
    }
    return !size;
}

bool layer_read(struct layer *layer, char *into, int64_t offset, int64_t size, int flags) {
    int file = layer->file;
    bool is_checked = layer->file_is_checked;
    int64_t place = place_of(layer, offset), done = 0;
    while (file >= 0 && done < size) { /* each part is checked while it is in the CPU's cache */
        int64_t part = is_checked && size - done > CHECKED_BYTES ? CHECKED_BYTES : size - done;
        if (!read_fully(file, into + done, offset + done, part, flags))
            break;
        if (is_checked && !is_sound(layer, into + done, place + done / BLOCK, part))
            return false;
        done += part;
    }
    if (done < size && !read_chunks(layer, into, place, size, flags))
        return false;
    if (is_checked || done < size)
        atomic_fetch_add_explicit(&layer->hits, 1, memory_order_relaxed);
    return true;
}

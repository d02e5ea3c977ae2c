/* A chain of layers, and for a disk the writable top above it. blockserver/volume.py drives it. */
#pragma once

#include "layer.h"

#define MAX_READ (1 << 20)
#define MAX_BLOCKS (MAX_READ / BLOCK + 1)

/* The blocks from `edges[i]` to the next edge are those of `layers[owners[i]]`, or zeros if -1.
 * Each layer's first byte lies at its `origins` on the disk. */
struct chain {
    const int64_t *edges;
    const int32_t *owners;
    int64_t runs;
    struct layer *const *layers;
    const int64_t *origins;
};

/* A part of a read that the node does not have. */
struct gap {
    int64_t layer, offset, size;
};

struct volume;

/* Without a `top` it is read-only. It refuses every request until it is given a chain. */
struct volume *volume_new(int64_t size, const char *top, bool direct);
void volume_free(struct volume *volume);
int64_t volume_size(const struct volume *volume);
bool volume_is_writable(const struct volume *volume);

/* Whole blocks. Returns how many gaps it left, with room for one in each block, or -errno. */
int volume_read(struct volume *volume, char *into, int64_t offset, int64_t size, struct gap *gaps,
                int flags);

/* Returns 0 or -errno. -EAGAIN means that it covers part of a block that must first be copied up. */
int volume_write(struct volume *volume, const char *data, int64_t offset, int64_t size);
int volume_copy_up(struct volume *volume, const char *block, int64_t offset);

/* Whole blocks, which then read as zeros and take no room. Returns 0 or -errno.
 * With `spare_watched` it leaves alone those that were written since volume_watch(). */
int volume_discard(struct volume *volume, int64_t offset, int64_t size, bool spare_watched);

/* Meanwhile each write fails with -EDQUOT. */
void volume_defer_writes(struct volume *volume, bool defer);

/* The rest are for whoever holds the lock, which keeps all requests out. */
void volume_lock(struct volume *volume);
void volume_unlock(struct volume *volume);
void volume_set_chain(struct volume *volume, const struct chain *chain);

/* A bit for each block in the top, or NULL if there is no top yet. */
const atomic_ullong *volume_written(const struct volume *volume);
/* Likewise for the chain's blocks that have been discarded, though they may have been written too. */
const atomic_ullong *volume_discarded(const struct volume *volume);
void volume_forget_top(struct volume *volume);

/* Until it is given NULL, it sets a bit of `writes` for each block that is written. */
void volume_watch(struct volume *volume, atomic_ullong *writes);

/* Until it is given NULL, it sets a bit of `reads` for each of the next `most` blocks it reads. */
void volume_record(struct volume *volume, atomic_ullong *reads, int64_t most);

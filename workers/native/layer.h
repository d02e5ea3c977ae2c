/* Reading what the node has of a layer. blockserver/layers.py tells it where that is. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

#define BLOCK 4096

struct layer;

/* Its runs of data begin at the blocks `starts`. A block's place is its number among them all. */
struct layer *layer_new(const int64_t *starts, const int64_t *places, int64_t runs, int64_t blocks);
void layer_free(struct layer *layer);

/* A sparse file, which it takes over. To let go of it, put an empty file on its descriptor. */
void layer_set_file(struct layer *layer, int file);

/* The first time, it takes the file to be sound, and from then on checks its reads of it.
 * Later it says whether the whole file is still as it was. */
bool layer_check_file(struct layer *layer);

/* Chunk `i` may be in `folder`, under the digest at `chunks + i * stride`. A read sets `read[i]`. */
void layer_set_chunks(struct layer *layer, const uint8_t *chunks, int64_t stride,
                      int64_t chunk_bytes, int folder, atomic_uchar *read);

/* How many checked reads it has served since the last call. */
int64_t layer_take_hits(struct layer *layer);

/* Whole blocks, all of them data. False if they are not here, or are not what they were.
 * Here and below, `flags` are those of preadv2. */
bool layer_read(struct layer *layer, char *into, int64_t offset, int64_t size, int flags);

/* Takes these blocks to be sound, and from now on checks its reads of them. */
void layer_trust(struct layer *layer, const char *blocks, int64_t place, int64_t count);

/* The index of the last of `sorted` that is not above `value`. */
int64_t find_run(const int64_t *sorted, int64_t count, int64_t value);
bool read_fully(int file, char *into, int64_t offset, int64_t size, int flags);

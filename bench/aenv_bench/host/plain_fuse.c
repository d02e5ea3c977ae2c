/* The least that serves one file over FUSE: plain_fuse FILE, with /dev/fuse as its input.
 *
 * Every name in the mount is that file, uncached, as a disk of ours is.
 */
#include <errno.h>
#include <fcntl.h>
#include <linux/fuse.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#define MAX_READ (1 << 20)

static _Alignas(4096) char request[MAX_READ + 4096], data[MAX_READ];

static void reply(int error, void *body, size_t size) {
    struct fuse_out_header out = {sizeof out + size, -error, ((struct fuse_in_header *)request)->unique};
    if (writev(0, (struct iovec[]){{&out, sizeof out}, {body, size}}, 2) < 0)
        return;
}

int main(int count, char **words) {
    int file = open(words[count - 1], O_RDONLY);
    struct fuse_in_header *in = (void *)request;
    struct fuse_read_in *asked = (void *)(in + 1);
    struct fuse_attr root = {.ino = 1, .mode = S_IFDIR | 0755};
    struct fuse_attr attr = {.ino = 2, .size = lseek(file, 0, SEEK_END), .mode = S_IFREG | 0644};
    while (read(0, request, sizeof request) > 0) {
        if (in->opcode == FUSE_READ)
            reply(0, data, pread(file, data, asked->size, asked->offset));
        else if (in->opcode == FUSE_INIT)
            reply(0, &(struct fuse_init_out){7, 31, .flags = FUSE_MAX_PAGES, .max_write = MAX_READ,
                  .max_pages = MAX_READ / getpagesize()}, sizeof(struct fuse_init_out));
        else if (in->opcode == FUSE_LOOKUP)
            reply(0, &(struct fuse_entry_out){.nodeid = 2, .attr = attr}, sizeof(struct fuse_entry_out));
        else if (in->opcode == FUSE_GETATTR)
            reply(0, &(struct fuse_attr_out){.attr_valid = 3600, .attr = in->nodeid == 1 ? root : attr},
                  sizeof(struct fuse_attr_out));
        else if (in->opcode == FUSE_OPEN)
            reply(0, &(struct fuse_open_out){.open_flags = FOPEN_DIRECT_IO}, sizeof(struct fuse_open_out));
        else if (in->opcode != FUSE_FORGET && in->opcode != FUSE_BATCH_FORGET)
            reply(ENOSYS, NULL, 0);
    }
}

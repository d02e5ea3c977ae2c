#include "system.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

void die(const char *what) {
    dprintf(STDERR_FILENO, "envd: %s: %m\n", what);
    _exit(1);
}

void *allocate(size_t size) {
    void *memory = calloc(1, size);
    if (!memory) die("calloc");
    return memory;
}

char *copy_text(const char *text) { return strcpy(allocate(strlen(text) + 1), text); }

void read_text(int folder, const char *name, char *text, size_t size) {
    int fd = openat(folder, name, O_RDONLY | O_CLOEXEC);
    if (fd < 0) return;
    ssize_t count = read(fd, text, size - 1);
    if (count >= 0) text[count] = '\0';
    close(fd);
}

bool write_text(int folder, const char *name, const char *text) {
    int fd = openat(folder, name, O_WRONLY | O_CLOEXEC);
    if (fd < 0) return false;
    bool written = write(fd, text, strlen(text)) >= 0;
    close(fd);
    return written;
}

uint64_t read_counter(int folder, const char *name, const char *key) {
    char text[256] = "";
    read_text(folder, name, text, sizeof text);
    char *found = strstr(text, key);
    return found ? strtoull(found + strlen(key), NULL, 10) : 0;
}

struct dirent *next_entry(DIR *folder) {
    struct dirent *entry;
    while ((entry = readdir(folder)) && (!strcmp(entry->d_name, ".") || !strcmp(entry->d_name, ".."))) {}
    return entry;
}

void remove_empty_folders(int parent) {
    DIR *folder = fdopendir(openat(parent, ".", O_DIRECTORY | O_CLOEXEC));
    if (!folder) return;
    for (struct dirent *entry; (entry = next_entry(folder));)
        if (entry->d_type == DT_DIR) unlinkat(parent, entry->d_name, AT_REMOVEDIR);
    closedir(folder);
}

uint64_t monotonic_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC_RAW, &now);
    return now.tv_sec * 1000000000ull + now.tv_nsec;
}

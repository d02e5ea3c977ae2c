#include "hosts.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "drives.h"
#include "network.h"
#include "roots.h"
#include "system.h"

#define FOLDER "run/etc" /* in the system's root */
#define RECENT_NAMES 14
#define MAX_HOSTS_BYTES (64 << 10)

static const char USUAL_HOSTS[] = "127.0.0.1\tlocalhost\n"
                                  "::1\tlocalhost ip6-localhost ip6-loopback\n"
                                  "fe00::0\tip6-localnet\n"
                                  "ff00::0\tip6-mcastprefix\n"
                                  "ff02::1\tip6-allnodes\n"
                                  "ff02::2\tip6-allrouters\n";

static const char *own_address; /* as it begins a line of the hosts file */

static FILE *open_file(const char *name, int how) {
    char path[32];
    snprintf(path, sizeof path, FOLDER "/%s", name);
    return fdopen(openat(system_root, path, O_WRONLY | O_CREAT | O_CLOEXEC | how, 0644), "w");
}

/* An image that has no room for the file still boots. */
static void mount_file(const char *name, const char *content) {
    FILE *file = open_file(name, O_TRUNC);
    if (!file || fputs(content, file) < 0 || fclose(file)) die(name);
    char target[32];
    snprintf(target, sizeof target, "/etc/%s", name);
    struct stat there;
    if (!lstat(target, &there) && !S_ISREG(there.st_mode)) remove(target); /* often a link */
    bind_from_system("/" FOLDER, name, target, &(uint64_t){0});
}

void mount_host_files(bool has_nic) {
    own_address = has_nic ? ADDRESS "\t" : "127.0.1.1\t";
    mkdirat(system_root, FOLDER, 0755);
    mount_file("hosts", USUAL_HOSTS);
    mount_file("hostname", "");
    mount_file("resolv.conf", has_nic ? "nameserver " GATEWAY "\n" : "");
}

static bool starts_with(const char *text, const char *start) {
    return !strncmp(text, start, strlen(start));
}

/* The newest name comes first, as the one that the address has. The oldest is the template's. */
static void add_to_hosts(const char *name) {
    static char text[MAX_HOSTS_BYTES + 1];
    char own_line[128];
    snprintf(own_line, sizeof own_line, "%s%s\n", own_address, name);
    read_text(system_root, FOLDER "/hosts", text, sizeof text);
    bool is_whole = strlen(text) < MAX_HOSTS_BYTES;
    FILE *file = open_file("hosts", is_whole ? O_TRUNC : O_APPEND);
    if (!file) return;
    if (!is_whole) strcpy(text, "\n"); /* its last line may lack one */
    unsigned names = 0;
    for (char *line = text, *end; *line; line = end + !!*end) {
        end = strchrnul(line, '\n');
        if (starts_with(line, own_address)) {
            if (!names++) fputs(own_line, file);
            if (starts_with(line, own_line) || (names > RECENT_NAMES && strstr(end, own_address)))
                continue;
        }
        fprintf(file, "%.*s\n", (int)(end - line), line);
    }
    if (!names) fputs(own_line, file);
    fclose(file);
}

void name_host(const char *name) {
    add_to_hosts(name);
    FILE *file = open_file("hostname", O_TRUNC);
    if (!file) return;
    fprintf(file, "%s\n", name);
    fclose(file);
}

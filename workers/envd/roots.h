/* The roots that a guest has, and moving between them.
 *
 * envd and ordinary commands live in the image's. The kernel's own threads live in the system's,
 * which is read-only and holds the modules and a container runtime. Each Compose service has one
 * more, which that runtime has made.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

#define MAX_SERVICE_NAME 64
#define SYSTEM "+system"

struct service {
    char name[MAX_SERVICE_NAME + 1]; /* the id of the command that runs it, or SYSTEM, or empty */
    pid_t pid;                       /* of its first process; 0 unless it is a Compose service */
    int pidfd;
    uint64_t capabilities;
    bool no_new_privileges;
};

/* Where envd is now. */
extern struct service service;
/* Folders of the system's, which no command can unmount. */
extern int system_root, cgroups;

/* Call it in the system's root. From then on `folder` is ours, in a mount namespace of its own. */
void adopt_root(const char *folder);

/* Takes on a service's files and network until leave_service(). Returns an error number, or 0. */
int enter_service(const char *name);
void leave_service(void);

/* Returns what end_visit() needs to come back. Both change the working folder. */
int visit_system(void);
void end_visit(int origin);

/* Whether the next children are born in the present service's pid namespace, or in envd's. */
bool fork_into_service(bool inside);
/* For such a child: all else that the service's own processes have. */
bool join_service(void);

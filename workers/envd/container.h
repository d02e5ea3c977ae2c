/* Makes a guest look as a container does on an ordinary Docker host. docs/docker.md has the rest. */
#pragma once

/* Returns in a child, which is PID 1 of a namespace without the kernel's threads. */
void hide_kernel_threads(void);
/* From then on CGROUP_ROOT is a group below the real root, which has no memory.max or cpu.max. */
void hide_root_cgroup(void);
/* The kernel's settings, and the limits that every command inherits. */
void apply_settings(void);

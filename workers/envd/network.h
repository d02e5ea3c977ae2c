/* Every guest has the same addresses for ever, since snapshots hold them. The node translates. */
#pragma once

#include <stdbool.h>

#define ADDRESS "192.0.0.2"
#define GATEWAY "192.0.0.1"

/* Returns whether the guest has a NIC. */
bool configure_network(void);

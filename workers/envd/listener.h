/* The ports on the guest's loopback whose connections are held for the host: its tunnels. */
#pragma once

#include "fields.h"

/* Takes a count and that many ports, and listens on those alone. Returns an error number, or 0,
 * and appends the ports that it cannot have. */
int listen_on_ports(struct request *request, struct buffer *reply);
/* Accepts connections only while there is room for them. */
void tend_listeners(void);

/* The guest's links. */
#pragma once

void configure_network(void);

"""How a call reaches a node and its result comes back: queues, data ports, detours, retries."""

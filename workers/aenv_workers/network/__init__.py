"""Each guest's network: a namespace of its own, and the rules for what may leave it."""

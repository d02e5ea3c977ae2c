"""The long-lived processes that start, watch and stop all the others."""

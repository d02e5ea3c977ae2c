"""The host's side of envd. The guest is hostile: nothing that it says is trusted."""

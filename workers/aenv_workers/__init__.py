"""The node. Nothing here is public: run it with `aenv worker` or `aenv up`."""

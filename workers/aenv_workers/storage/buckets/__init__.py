"""Where a repository keeps its objects: in a folder, or in S3."""

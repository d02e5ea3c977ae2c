"""Running many episodes, and grading them. `aenv_client` exports the public part."""

"""Making the disk of a template: from an OCI image, a Dockerfile or an E2B recipe."""

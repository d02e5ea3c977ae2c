"""Templates: pulled from images or built from Dockerfiles, then booted once for each size."""

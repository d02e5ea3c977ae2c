#!/bin/sh
# Writes the .env that docker-compose.yml needs, in the current folder, unless there is one.
set -euC
umask 077

random() { od -An -N20 -tx1 /dev/urandom | tr -d ' \n'; }

cat >.env <<END
REDIS_PASSWORD=$(random)
S3_PASSWORD=$(random)
API_KEY=e2b_$(random)
FLOWER_PASSWORD=$(random)
END

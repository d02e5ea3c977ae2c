# A fleet on one Linux host, which others can join. docs/deployment.md describes the variables.
#
#     deploy/new-secrets.sh [ADDRESS]
#     docker compose up --build --wait
#
# Without ADDRESS it listens on loopback. With it, every service speaks only TLS.
name: aenv

x-service: &service
  # Clients dial each node's data port themselves, so all must see a node at the same address.
  network_mode: host
  restart: unless-stopped
  logging:
    driver: local

x-aenv: &aenv
  <<: *service
  build:
    context: .
    target: aenv

x-redis-url: &redis-url
  AENV_REDIS_URL: redis${ADDRESS:+s}://:${REDIS_PASSWORD:?run deploy/new-secrets.sh}@${FIRST_HOST:-${ADDRESS:-127.0.0.1}}:${REDIS_PORT:-6379}/0${ADDRESS:+?ssl_ca_certs=/etc/aenv/ca.crt}

x-health: &health
  interval: 15s
  timeout: 10s
  retries: 3
  start_period: 2m

services:
  redis:
    <<: *service
    extends: {file: deploy/compose-tls.yml, service: "redis${ADDRESS:+-tls}"}
    image: redis:7
    user: redis
    working_dir: /data
    command:
      - sh
      - -c
      # From standard input, which keeps the password off the command line.
      - |
        exec redis-server - <<END
        bind ${ADDRESS:-127.0.0.1}
        port ${REDIS_PORT:-6379}
        requirepass $$REDISCLI_AUTH
        appendonly yes
        auto-aof-rewrite-min-size 16mb
        save ""
        maxmemory-policy noeviction
        client-output-buffer-limit pubsub 256mb 0 0
        $$TLS_SETTINGS
        END
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?run deploy/new-secrets.sh}
    volumes:
      - redis:/data
    healthcheck:
      <<: *health
      test: redis-cli ${ADDRESS:+--tls --cacert /etc/aenv/ca.crt} -h ${ADDRESS:-127.0.0.1} -p ${REDIS_PORT:-6379} ping | grep -q PONG

  s3:
    <<: *service
    extends: {file: deploy/compose-tls.yml, service: "s3${ADDRESS:+-tls}"}
    build:
      context: .
      target: s3
    command: minio server --quiet ${ADDRESS:+--certs-dir /certs} --address ${ADDRESS:-127.0.0.1}:${S3_PORT:-9000} /data
    environment:
      MINIO_ROOT_USER: aenv
      MINIO_ROOT_PASSWORD: ${S3_PASSWORD:?run deploy/new-secrets.sh}
      MINIO_BROWSER: "off"
      MINIO_UPDATE: "off"
    volumes:
      - s3:/data
    healthcheck:
      <<: *health
      test: curl -fsS --noproxy '*' ${ADDRESS:+--cacert /etc/aenv/ca.crt} http${ADDRESS:+s}://${ADDRESS:-127.0.0.1}:${S3_PORT:-9000}/minio/health/cluster

  worker:
    <<: *aenv
    extends: {file: deploy/compose-tls.yml, service: "worker${ADDRESS:+-tls}"}
    command: [aenv, worker]
    # It opens /dev/kvm and /dev/fuse, mounts, and gives each VMM its own namespaces and cgroups.
    user: root
    privileged: true
    # It can divide its cgroup only if it is alone there, so it must have no `init`.
    cgroup: private
    ulimits:
      nofile: 524288
    stop_grace_period: 6m # it uploads its paused sandboxes
    environment:
      <<: *redis-url
      AENV_HOME: /var/lib/aenv
      AENV_CACHE: /var/cache/aenv
      AENV_NODE_ID: ${NODE_ID:-node-1}
      AENV_NODE_LISTEN: ${ADDRESS:-127.0.0.1}
      AENV_NODE_DATA_PORT: ${DATA_PORT:-7100}
      AENV_NETWORK_ENABLED: ${GUEST_NETWORK:-true}
      AENV_STORAGE_OVERLAYBD_S3_ENDPOINT: http${ADDRESS:+s}://${FIRST_HOST:-${ADDRESS:-127.0.0.1}}:${S3_PORT:-9000}
      AENV_STORAGE_OVERLAYBD_S3_BUCKET: aenv
      AENV_STORAGE_OVERLAYBD_S3_REGION: us-east-1
      AENV_STORAGE_OVERLAYBD_S3_ACCESS_KEY_ID: aenv
      AENV_STORAGE_OVERLAYBD_S3_SECRET_ACCESS_KEY: ${S3_PASSWORD:?run deploy/new-secrets.sh}
    volumes:
      - node:/var/lib/aenv
      - cache:/var/cache/aenv
    depends_on:
      redis: {condition: service_healthy}
      s3: {condition: service_healthy}
    healthcheck:
      <<: *health
      start_period: 10m # where there is KVM, its first start builds a guest kernel
      test: aenv status --json | grep -q "\"id\":.\"$$AENV_NODE_ID\""

  runner:
    <<: *aenv
    extends: {file: deploy/compose-tls.yml, service: "runner${ADDRESS:+-tls}"}
    command: [aenv, runner]
    cap_drop: [ALL]
    stop_grace_period: 1m # it kills its sandboxes, and hands its tasks back
    environment:
      <<: *redis-url
    depends_on:
      redis: {condition: service_healthy}
    healthcheck:
      <<: *health
      test: aenv status --json | grep -q '"runner\.'

  gateway:
    <<: *aenv
    extends: {file: deploy/compose-tls.yml, service: "gateway${ADDRESS:+-tls}"}
    command: [aenv, gateway]
    cap_drop: [ALL]
    environment:
      <<: *redis-url
      AENV_GATEWAY_LISTEN: ${ADDRESS:-127.0.0.1}
      AENV_GATEWAY_PORT: ${GATEWAY_PORT:-8000}
      AENV_GATEWAY_API_KEY: ${API_KEY:?run deploy/new-secrets.sh}
    depends_on:
      redis: {condition: service_healthy}
    healthcheck:
      <<: *health
      test: curl -fsS --noproxy '*' ${ADDRESS:+--cacert /etc/aenv/ca.crt} http${ADDRESS:+s}://${ADDRESS:-127.0.0.1}:${GATEWAY_PORT:-8000}/health

  flower:
    <<: *aenv
    extends: {file: deploy/compose-tls.yml, service: "flower${ADDRESS:+-tls}"}
    command: [aenv, flower]
    cap_drop: [ALL]
    environment:
      <<: *redis-url
      FLOWER_ADDRESS: ${ADDRESS:-127.0.0.1}
      FLOWER_PORT: ${FLOWER_PORT:-5555}
      FLOWER_BASIC_AUTH: aenv:${FLOWER_PASSWORD:?run deploy/new-secrets.sh}
    depends_on:
      redis: {condition: service_healthy}
    healthcheck:
      <<: *health
      test: curl -fsS --noproxy '*' ${ADDRESS:+--cacert /etc/aenv/ca.crt} http${ADDRESS:+s}://${ADDRESS:-127.0.0.1}:${FLOWER_PORT:-5555}/healthcheck

volumes:
  cache:
  node:
  redis:
  s3:

# What the services of docker-compose.yml extend: `NAME` on loopback, and `NAME-tls` with ADDRESS.

x-file: &file
  type: bind
  read_only: true
  bind:
    create_host_path: false # `deploy/new-secrets.sh ADDRESS` writes it

x-files:
  - &ca {<<: *file, source: ../tls/ca.crt, target: /etc/aenv/ca.crt}
  - &certificate {<<: *file, source: ../tls/server.crt, target: /etc/aenv/server.crt}
  - &key {<<: *file, source: ../tls/server.key, target: /etc/aenv/server.key}

services:
  redis: {}
  redis-tls:
    volumes: [*ca, *certificate, *key]
    environment:
      TLS_SETTINGS: |
        port 0
        tls-port ${REDIS_PORT:-6379}
        tls-cert-file /etc/aenv/server.crt
        tls-key-file /etc/aenv/server.key
        tls-auth-clients no

  s3: {}
  s3-tls:
    volumes:
      - *ca
      - {<<: *certificate, target: /certs/public.crt}
      - {<<: *key, target: /certs/private.key}

  worker: {}
  worker-tls:
    volumes: [*ca]
    environment:
      AWS_CA_BUNDLE: /etc/aenv/ca.crt

  runner: {}
  runner-tls:
    volumes: [*ca]

  gateway: {}
  gateway-tls:
    volumes: [*ca, *certificate, *key]
    environment:
      AENV_GATEWAY_TLS_CERTIFICATE: /etc/aenv/server.crt
      AENV_GATEWAY_TLS_KEY: /etc/aenv/server.key

  flower: {}
  flower-tls:
    volumes: [*ca, *certificate, *key]
    environment:
      FLOWER_CERTFILE: /etc/aenv/server.crt
      FLOWER_KEYFILE: /etc/aenv/server.key

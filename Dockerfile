# The images that docker-compose.yml runs. docs/deployment.md describes them.

# MinIO no longer publishes an image. This is conda-forge's build, which the tests use too.
FROM mambaorg/micromamba:2 AS s3
RUN micromamba install --yes --name base --override-channels --channel conda-forge \
        curl minio-server \
    && micromamba clean --all --yes
USER root
RUN install --directory --owner "$MAMBA_USER" /certs /data
USER $MAMBA_USER
ENV PATH=/opt/conda/bin:$PATH

# A worker, a runner, a gateway or Flower. It has all that the first node needs to make guests' files,
# and iptables, with which a node lets its guests past Docker's rules.
FROM debian:12 AS aenv
RUN case "$(uname -m)" in aarch64) qemu=arm ;; *) qemu=x86 ;; esac \
    && apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        ca-certificates curl e2fsprogs fuse3 gcc iproute2 iptables kmod \
        libc6-dev mmdebstrap nftables openssl python3 python3-venv redis-server skopeo \
        "qemu-system-$qemu" \
    && rm -rf /var/lib/apt/lists/*
WORKDIR /src
COPY pyproject.toml README.md ./
COPY broker broker
COPY client client
COPY gateway gateway
COPY bench bench
COPY tasks tasks
COPY workers workers
RUN python3 -m venv /opt/aenv \
    && /opt/aenv/bin/pip install --no-cache-dir ".[node]" \
    && useradd --create-home aenv
# A build cannot tell whether its image will run on a host with KVM.
RUN /opt/aenv/bin/python -m aenv_workers.vmm.firecracker.release /opt/aenv/bin \
    || echo "Firecracker could not be installed, so this image's nodes will use QEMU." >&2
ENV PATH=/opt/aenv/bin:$PATH
USER aenv
WORKDIR /home/aenv
CMD ["aenv", "--help"]

#!/usr/bin/env bash
# Installs whatever is missing: Debian packages, then .venv with this checkout in it.
# With --tests, also what the tests and benchmarks need.
set -euo pipefail
cd "$(dirname "$0")/.."

packages=(
    ca-certificates e2fsprogs fuse3 gcc git libc6-dev mmdebstrap python3 python3-venv redis-server
    iproute2 nftables skopeo
)
for_tests=false
if [[ ${1:-} == --tests ]]; then
    for_tests=true
    packages+=(apache2-utils busybox-static chromium cpio curl docker-registry fio iptables openssl umoci)
fi
case "$(uname -m)" in
    x86_64) packages+=(qemu-system-x86) ;;
    aarch64) packages+=(qemu-system-arm) ;;
    *) echo "aenv nodes run on x86-64 and aarch64 only" >&2 && exit 1 ;;
esac
as_root=()
if ((EUID != 0)); then
    as_root=(sudo)
    packages+=(fakeroot uidmap)
fi

if ! command -v apt-get >/dev/null; then
    echo "This script needs Debian 12 or later. For other hosts, see docs/operating.md." >&2
    exit 1
fi

install_packages() {
    local missing=() package
    for package; do
        [[ $(dpkg-query -Wf '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] ||
            missing+=("$package")
    done
    ((${#missing[@]})) || return 0
    echo "Installing ${missing[*]}"
    "${as_root[@]}" apt-get update -qq || true # one broken source need not stop the others
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
        apt-get install -qq --no-install-recommends "${missing[@]}" >/dev/null
}

install_packages "${packages[@]}"
# The lab needs it. QEMU stopped including it in version 8.
if $for_tests && [[ ! -x /usr/lib/qemu/virtiofsd && $(uname -m) == x86_64 ]]; then
    install_packages virtiofsd
fi

stamp=.venv/installed-for
wanted="$PWD $(sha256sum <pyproject.toml)"
if [[ $(cat "$stamp" 2>/dev/null) != "$wanted" ]]; then
    echo "Installing aenv into .venv"
    python3 -m venv --clear .venv
    .venv/bin/python -m pip install --quiet --editable '.[dev]'
    echo "$wanted" >"$stamp"
fi

# Debian has no S3 server.
if $for_tests && [[ ! -x .venv/minio/bin/minio ]] && ! command -v minio >/dev/null; then
    if conda=$(type -P micromamba || type -P mamba || type -P conda); then
        echo "Installing MinIO into .venv"
        "$conda" create --quiet --yes --prefix "$PWD/.venv/minio" \
            --override-channels --channel conda-forge minio-server
    else
        echo "The S3 tests will be skipped: put minio or micromamba on the PATH." >&2
    fi
fi

# Debian 12's is too old for the compose file. The tests need no Docker engine.
if $for_tests && [[ ! -x .venv/compose/bin/docker-compose ]]; then
    if conda=$(type -P micromamba || type -P mamba || type -P conda); then
        echo "Installing Docker Compose into .venv"
        "$conda" create --quiet --yes --prefix "$PWD/.venv/compose" \
            --override-channels --channel conda-forge docker-compose
    else
        echo "The compose file's tests will be skipped: put micromamba on the PATH." >&2
    fi
fi
if $for_tests && ! command -v systemd-analyze >/dev/null; then
    install_packages systemd
fi

# Harbor needs Python 3.12, so the frameworks have an environment of their own.
if $for_tests && [[ ! -x .venv/integrations/bin/harbor ]]; then
    if conda=$(type -P micromamba || type -P mamba || type -P conda); then
        echo "Installing Harbor and mini-swe-agent into .venv"
        rm -rf .venv/integrations
        "$conda" create --quiet --yes --prefix "$PWD/.venv/integrations" \
            --override-channels --channel conda-forge python=3.12
        (
            # uv is far quicker than pip at so many packages, but does not read pip's settings.
            pip=(.venv/bin/python -m pip)
            "${pip[@]}" install --quiet uv
            pip_setting() { "${pip[@]}" config get "global.$1" 2>/dev/null; }
            index=${PIP_INDEX_URL:-$(pip_setting index-url)} && export UV_DEFAULT_INDEX=$index
            cert=${PIP_CERT:-$(pip_setting cert)} && export SSL_CERT_FILE=$cert
            .venv/bin/uv pip install --quiet --python .venv/integrations/bin/python \
                --editable '.[harbor,mini-swe-agent]'
        )
    else
        echo "The integrations' tests will be skipped: put micromamba on the PATH." >&2
    fi
fi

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

if $for_tests && ! command -v systemd-analyze >/dev/null; then
    install_packages systemd
fi

stamp=.venv/installed-for
wanted="$PWD $(sha256sum <pyproject.toml)"
[[ $(cat "$stamp" 2>/dev/null) == "$wanted" ]] || python3 -m venv --clear .venv

install_aenv() {
    if [[ ! -e $stamp ]]; then
        echo "Installing aenv into .venv"
        .venv/bin/python -m pip install --quiet --editable '.[dev]'
        echo "$wanted" >"$stamp"
    fi
    # Or, where Python may not cache bytecode itself, each of a node's processes compiles it anew.
    .venv/bin/python -m compileall -q broker tasks workers client gateway bench
}

# What Debian 12 lacks, or has too old a version of, goes into .venv/FOLDER.
conda=$(type -P micromamba || type -P mamba || type -P conda || true)
from_conda_forge() { # FOLDER PACKAGE...
    echo "Installing ${*:2} into .venv"
    rm -rf ".venv/$1"
    "$conda" create --quiet --yes --prefix "$PWD/.venv/$1" --override-channels -c conda-forge "${@:2}"
}

install_test_tools() {
    if [[ -z $conda ]]; then
        echo "Without micromamba on the PATH, tests that need what Debian lacks are skipped." >&2
        return
    fi
    [[ -x .venv/minio/bin/minio ]] || command -v minio >/dev/null ||
        from_conda_forge minio minio-server
    [[ -x .venv/compose/bin/docker-compose ]] || from_conda_forge compose docker-compose

    node_version=$(command -v npm >/dev/null && node -p 'parseInt(process.versions.node)' || echo 0)
    ((node_version >= 20)) || [[ -x .venv/node/bin/npm ]] || from_conda_forge node 'nodejs>=22'

    if [[ ! -x .venv/integrations/bin/harbor ]]; then
        # uv is far quicker than pip at so many packages, but does not read pip's settings.
        from_conda_forge integrations python=3.12 uv
        pip_setting() { .venv/bin/python -m pip config get "global.$1" 2>/dev/null; }
        index=${PIP_INDEX_URL:-$(pip_setting index-url)} && export UV_DEFAULT_INDEX=$index
        cert=${PIP_CERT:-$(pip_setting cert)} && export SSL_CERT_FILE=$cert
        .venv/integrations/bin/uv pip install --quiet --python .venv/integrations/bin/python \
            --editable '.[harbor,mini-swe-agent]'
    fi
}

install_aenv &
installing=$!
if $for_tests; then
    install_test_tools
fi
wait "$installing"

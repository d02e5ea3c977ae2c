#!/usr/bin/env bash
# Installs whatever is missing: Debian packages, then .venv with this checkout in it.
# With --tests, also what the tests and benchmarks need.
# PYTHON names the interpreter, or is `newest` for conda-forge's. .venv remembers the choice.
set -euo pipefail
cd "$(dirname "$0")/.."

packages=(
    ca-certificates e2fsprogs fuse3 gcc git libc6-dev mmdebstrap python3 python3-venv redis-server
    iproute2 kmod nftables skopeo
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

install_micromamba() {
    # conda's own library for Python can install it, and pip can install that.
    rm -rf .venv/rattler
    python3 -m venv .venv/rattler
    .venv/rattler/bin/pip install --quiet py-rattler
    .venv/rattler/bin/python - <<'END'
import asyncio, rattler
packages = asyncio.run(rattler.solve(["conda-forge"], ["micromamba"], virtual_packages=rattler.VirtualPackage.detect()))
asyncio.run(rattler.install(packages, ".venv/micromamba", show_progress=False))
END
}

# What Debian 12 lacks, or has too old a version of, goes into .venv/FOLDER.
from_conda_forge() { # FOLDER PACKAGE...
    local conda
    if ! conda=$(type -P micromamba || type -P mamba || type -P conda); then
        conda=.venv/micromamba/bin/micromamba
        [[ -x $conda ]] || install_micromamba
    fi
    echo "Installing ${*:2} into .venv/$1"
    rm -rf ".venv/$1"
    "$conda" create --quiet --yes --prefix "$PWD/.venv/$1" --override-channels -c conda-forge "${@:2}"
}

python=${PYTHON:-$(cat .venv/made-with 2>/dev/null || echo python3)}
if [[ $python != newest ]]; then
    # Its real path, in case it is the one in the .venv that is about to be replaced.
    interpreter=$("$python" -c 'import os, sys; print(os.path.realpath(sys.executable))')
fi

stamp=.venv/installed-for
wanted="$PWD $python $(sha256sum <pyproject.toml)"
if [[ $(cat "$stamp" 2>/dev/null) != "$wanted" ]]; then
    rm -rf .venv
    if [[ $python == newest ]]; then
        from_conda_forge newest python
        interpreter=.venv/newest/bin/python
    fi
    "$interpreter" -m venv .venv
    echo "$python" >.venv/made-with
fi

compile_aenv() { # PYTHON
    # Or, where Python may not cache bytecode itself, each of a node's processes compiles it anew.
    "$1" -m compileall -q broker tasks workers client gateway bench
}

install_aenv() {
    if [[ ! -e $stamp ]]; then
        echo "Installing aenv into .venv, on $(.venv/bin/python --version)"
        .venv/bin/python -m pip install --quiet --editable '.[dev]'
        echo "$wanted" >"$stamp"
    fi
    compile_aenv .venv/bin/python
}

install_on_another_python() { # FOLDER VERSION EXTRAS [OPTION...]
    # uv is far quicker than pip at so many packages, but does not read pip's settings.
    from_conda_forge "$1" "python=$2" uv
    pip_setting() { .venv/bin/python -m pip config get "global.$1" 2>/dev/null; }
    index=${PIP_INDEX_URL:-$(pip_setting index-url)} && export UV_DEFAULT_INDEX=$index
    cert=${PIP_CERT:-$(pip_setting cert)} && export SSL_CERT_FILE=$cert
    ".venv/$1/bin/uv" pip install --quiet --python ".venv/$1/bin/python" "${@:4}" --editable ".[$3]"
}

unpack_promtool() (
    # conda-forge lacks it. Debian 12 has it only in a package that, if installed, starts a server.
    echo "Unpacking promtool into .venv/promtool"
    mkdir -p .venv/promtool/bin && cd .venv/promtool
    "${as_root[@]}" apt-get update -qq || true
    apt-get download -qq promtool 2>/dev/null || apt-get download -qq prometheus
    dpkg-deb --fsys-tarfile ./*.deb | tar -x -C bin --strip-components=3 ./usr/bin/promtool
    rm ./*.deb
)

install_test_tools() {
    [[ -x .venv/minio/bin/minio ]] || command -v minio >/dev/null ||
        from_conda_forge minio minio-server

    [[ -x .venv/promtool/bin/promtool ]] || command -v promtool >/dev/null || unpack_promtool

    node_version=$(command -v npm >/dev/null && node -p 'parseInt(process.versions.node)' || echo 0)
    ((node_version >= 20)) || [[ -x .venv/node/bin/npm ]] || from_conda_forge node 'nodejs>=22'

    [[ -x .venv/integrations/bin/harbor ]] ||
        install_on_another_python integrations 3.12 harbor,mini-swe-agent
    # Apart, since it would hold back some of the packages that Harbor uses.
    [[ -x .venv/inspect/bin/inspect ]] || install_on_another_python inspect 3.12 inspect
    ln -sfn ../compose .venv/inspect/compose

    oldest=$(sed -n 's/^requires-python = ">=\(.*\)"$/\1/p' pyproject.toml)
    [[ -x .venv/oldest/bin/aenv ]] ||
        install_on_another_python oldest "$oldest" dev --compile-bytecode \
            $(sed -n 's/^ *"\(celery\|kombu\|redis\)>=\([0-9.]*\).*/\1==\2/p' pyproject.toml)
    ln -sfn ../compose .venv/oldest/compose
    compile_aenv .venv/oldest/bin/python
}

install_aenv &
installing=$!
# It only reads Compose files, so no engine is needed.
if [[ ! -x .venv/compose/bin/docker-compose ]] && { $for_tests || ! docker compose version &>/dev/null; }; then
    from_conda_forge compose docker-compose || ! $for_tests
fi
if $for_tests; then
    install_test_tools
fi
wait "$installing"

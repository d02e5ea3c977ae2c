#!/usr/bin/env bash
# Installs whatever is missing: the host's packages, then .venv with this checkout in it.
# With --tests, also what the tests and benchmarks need.
# PYTHON names the interpreter, or is `newest` for conda-forge's. .venv remembers the choice.
set -euo pipefail
cd "$(dirname "$0")/.."

fail() { echo "$*" >&2 && exit 1; }

case "$*" in
    "") for_tests=false ;;
    --tests) for_tests=true ;;
    *) fail "usage: scripts/setup.sh [--tests]" ;;
esac

. scripts/host-packages.sh
if $for_tests; then install_packages_with_tests; else install_packages "${packages[@]}"; fi

is_at_least() { # VERSION PROGRAM, which is looked for where a node would look
    local said
    said=$(PATH=$PWD/.venv/bin:$PATH "$2" --version 2>/dev/null) && [[ $said =~ [0-9]+\.[0-9]+ ]] &&
        printf '%s\n' "$1" "${BASH_REMATCH[0]}" | sort --version-sort --check=quiet
}

install_micromamba() {
    # conda's own library for Python can install it, and pip can install that.
    rm -rf .venv/rattler
    python3 -m venv .venv/rattler >/dev/null ||
        fail "To reach conda-forge, set-up needs micromamba, conda, or a python3 with venv (python3-venv)."
    .venv/rattler/bin/pip install --quiet --only-binary :all: py-rattler
    .venv/rattler/bin/python - <<'END'
import asyncio, os, rattler
packages = asyncio.run(rattler.solve(["conda-forge"], ["micromamba"], virtual_packages=rattler.VirtualPackage.detect()))
asyncio.run(rattler.install(packages, ".venv/micromamba", show_progress=False))
os._exit(0)  # its threads can abort Python as that shuts down
END
}

# What the host lacks, or has too old a version of, goes into .venv/FOLDER.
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

oldest=$(sed -n 's/^requires-python = ">=\(.*\)"$/\1/p' pyproject.toml)
python=${PYTHON:-$(cat .venv/made-with 2>/dev/null || echo python3)}
if [[ $python != newest ]]; then
    # Its real path, in case it is the one in the .venv that is about to be replaced.
    locate='import ensurepip, os, sys; print(os.path.realpath(sys.executable))'
    if ! interpreter=$("$python" -c "$locate" 2>/dev/null) || ! is_at_least "$oldest" "$interpreter"; then
        [[ -z ${PYTHON:-} ]] || fail "PYTHON must name Python $oldest or later, with venv, or be 'newest'."
        python=newest
    fi
fi

stamp=.venv/installed-for
wanted="$PWD $python $(sha256sum <pyproject.toml)"
if [[ $(cat "$stamp" 2>/dev/null) != "$wanted" ]]; then
    # Snapshots need the Firecracker that made them, which may not be there to download again.
    [[ ! -d .venv ]] || find .venv -mindepth 1 ! -regex '\.venv/bin\(/firecracker\|/jailer\)?' -delete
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

install_redis_and_skopeo() {
    if ! is_at_least 7.0 redis-server; then
        # In Debian's redis-tools, that is the server's program too. It goes by its own name.
        if is_at_least 7.0 /usr/bin/redis-check-rdb; then
            ln -sf /usr/bin/redis-check-rdb .venv/bin/redis-server
        else
            from_conda_forge redis 'redis-server>=7'
            ln -sf ../redis/bin/redis-server .venv/bin/redis-server
        fi
    fi
    if ! is_at_least 1.9 skopeo; then
        from_conda_forge skopeo 'skopeo>=1.9'
        # It does not look for the signature policy that comes with it, and fails without one.
        install /dev/stdin .venv/bin/skopeo <<'END'
#!/bin/sh
prefix=$(dirname "$0")/../skopeo
[ -e /etc/containers/policy.json ] || [ -e ~/.config/containers/policy.json ] ||
    set -- --policy "$prefix/etc/containers/policy.json" "$@"
exec "$prefix/bin/skopeo" "$@"
END
    fi
}

has_kvm() {
    [[ -c /dev/kvm ]] && { [[ $(uname -m) == aarch64 ]] || grep -qwE 'vmx|svm' /proc/cpuinfo; }
}

install_vmm() {
    if has_kvm && [[ ! -x .venv/bin/firecracker ]]; then
        echo "Installing Firecracker into .venv/bin"
        .venv/bin/python -m aenv_workers.vmm.firecracker.release .venv/bin ||
            echo "Firecracker could not be installed, so nodes will use QEMU. Run this again to retry." >&2
    fi
    is_at_least 7.2 "qemu-system-$(uname -m)" && return
    echo "QEMU 7.2 or later is not installed. $(how_to_get_qemu)" >&2
    # Only root can start Firecracker's jailer.
    if has_kvm && [[ -x .venv/bin/firecracker ]] && ! $for_tests; then
        echo "Until then a node runs only as root, on Firecracker." >&2
    else
        exit 1
    fi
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
    mkdir -p .venv/promtool/{bin,lists/partial} && cd .venv/promtool
    # With lists of its own, apt needs no root.
    apt=(apt-get -qq -o "Dir::State::Lists=$PWD/lists" -o "Dir::Cache=$PWD/lists" -o APT::Sandbox::User=root)
    "${apt[@]}" update || true
    "${apt[@]}" download promtool 2>/dev/null || "${apt[@]}" download prometheus
    dpkg-deb --fsys-tarfile ./*.deb | tar -x -C bin --strip-components=3 ./usr/bin/promtool
    rm -r ./*.deb lists
)

install_test_tools() {
    [[ -x .venv/minio/bin/minio ]] || command -v minio >/dev/null ||
        from_conda_forge minio minio-server
    [[ -x .venv/seaweedfs/bin/weed ]] || from_conda_forge seaweedfs seaweedfs
    [[ -x .venv/valkey/bin/valkey-server ]] || from_conda_forge valkey valkey-server
    [[ -x .venv/kubernetes/bin/kube-apiserver ]] ||
        from_conda_forge kubernetes kubernetes-server kubernetes-helm etcd

    [[ -x .venv/promtool/bin/promtool ]] || command -v promtool >/dev/null || unpack_promtool

    node_version=$(command -v npm >/dev/null && node -p 'parseInt(process.versions.node)' || echo 0)
    ((node_version >= 20)) || [[ -x .venv/node/bin/npm ]] || from_conda_forge node 'nodejs>=22'

    [[ -x .venv/integrations/bin/harbor ]] ||
        install_on_another_python integrations 3.12 harbor,mini-swe-agent
    # Apart, since it would hold back some of the packages that Harbor uses.
    [[ -x .venv/inspect/bin/inspect ]] || install_on_another_python inspect 3.12 inspect
    ln -sfn ../compose .venv/inspect/compose
    for each in verifiers openai-agents; do # which need different versions of openai
        [[ -x .venv/frameworks/$each/bin/python ]] ||
            install_on_another_python "frameworks/$each" 3.12 "$each"
    done

    [[ -x .venv/oldest/bin/aenv ]] ||
        install_on_another_python oldest "$oldest" dev --compile-bytecode \
            $(sed -n 's/^ *"\(celery\|kombu\|redis\)>=\([0-9.]*\).*/\1==\2/p' pyproject.toml)
    ln -sfn ../compose .venv/oldest/compose
    compile_aenv .venv/oldest/bin/python
}

install_aenv &
installing=$!
trap wait EXIT # so that a failure below leaves no pip running
install_redis_and_skopeo
# It only reads Compose files, so no engine is needed.
if [[ ! -x .venv/compose/bin/docker-compose ]] && { $for_tests || ! docker compose version &>/dev/null; }; then
    from_conda_forge compose docker-compose || ! $for_tests
fi
if $for_tests; then
    install_test_tools
fi
wait "$installing"
install_vmm
command -v fusermount3 >/dev/null || ((EUID == 0)) || fail "A node without root needs the package fuse3."
if [[ $manager != apt-get ]]; then
    echo "This host cannot make guests' files. Unless it joins a fleet, import them: see docs/operating.md."
fi

# shellcheck shell=bash
# The part of setup.sh that installs the host's own packages, through apt or dnf.

case "$(uname -m)" in
    x86_64) debian_qemu=qemu-system-x86 fedora_qemu=qemu-system-x86-core ;;
    aarch64) debian_qemu=qemu-system-arm fedora_qemu=qemu-system-aarch64-core ;;
    *) fail "aenv nodes run on x86-64 and aarch64 only." ;;
esac
# shellcheck source=/dev/null
distribution=$(. /etc/os-release && echo "$ID")

# `optional` is what conda-forge has too, or only a node with root uses. None is worth a password.
if [[ -e /etc/debian_version ]]; then
    manager=apt-get
    packages=(
        ca-certificates e2fsprogs fuse3 gcc git kmod libc6-dev mmdebstrap openssl
        python3 python3-venv "$debian_qemu"
    )
    # redis-tools has the server's program. redis-server only adds a service, on port 6379.
    optional=(iproute2 nftables redis-tools skopeo)
    ((EUID == 0)) || packages+=(fakeroot uidmap)
elif command -v dnf >/dev/null; then
    manager=dnf
    packages=(ca-certificates e2fsprogs fuse3 openssl python3)
    optional=(iproute nftables skopeo)
    # The QEMU of Red Hat Enterprise Linux and its rebuilds lacks the microvm machine.
    [[ $distribution != fedora ]] || packages+=("$fedora_qemu")
else
    manager="" packages=() optional=()
    echo "This host has neither apt nor dnf. docs/operating.md lists the programs to install." >&2
fi

is_installed() {
    if [[ $manager == dnf ]]; then
        rpm --quiet --query --whatprovides "$1"
    else
        [[ $(dpkg-query -Wf '${db:Status-Status}' "$1" 2>/dev/null) == installed ]]
    fi
}

missing_of() {
    local package
    for package; do is_installed "$package" || echo "$package"; done
}

# Without root or sudo it only names them, and set-up goes on with what there is.
install_packages() {
    local missing extra as_root=()
    mapfile -t missing < <(missing_of "$@")
    mapfile -t extra < <(missing_of "${optional[@]}")
    if ((EUID != 0)); then
        ((${#missing[@]})) || return 0
        if ! command -v sudo >/dev/null || ! sudo true; then
            echo "Some packages are missing. Have root run: $manager install ${missing[*]}" >&2
            return 0
        fi
        as_root=(sudo)
    fi
    missing+=("${extra[@]}")
    ((${#missing[@]})) || return 0
    echo "Installing ${missing[*]}"
    if [[ $manager == dnf ]]; then
        "${as_root[@]}" dnf install --quiet --assumeyes --setopt=install_weak_deps=False "${missing[@]}"
    else
        "${as_root[@]}" apt-get update -qq || true # one broken source need not stop the others
        "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
            apt-get install -qq --no-install-recommends "${missing[@]}" >/dev/null
    fi
}

install_packages_with_tests() {
    [[ $manager == apt-get ]] || fail "The tests build Debian images, so they need Debian or Ubuntu."
    packages+=(apache2-utils busybox-static cpio curl docker-registry fio gpg gpg-agent)
    packages+=(iproute2 iptables make nftables umoci)
    # Ubuntu's is a snap, which cannot see the tests' files.
    [[ $distribution == ubuntu ]] || packages+=(chromium)
    command -v systemd-analyze >/dev/null || packages+=(systemd)
    install_packages "${packages[@]}"
    # The lab needs it. QEMU stopped including it in version 8.
    if [[ ! -x /usr/lib/qemu/virtiofsd && $(uname -m) == x86_64 ]]; then
        install_packages virtiofsd || echo "Without virtiofsd, the tests of Firecracker fail." >&2
    fi
}

how_to_get_qemu() {
    if [[ $manager == apt-get ]] && ! is_installed "$debian_qemu"; then
        echo "Have root run: apt-get install $debian_qemu"
    elif [[ $distribution == ubuntu ]]; then
        echo "Have root run: add-apt-repository ppa:canonical-server/server-backports && apt-get install $debian_qemu"
    elif [[ $distribution == fedora ]]; then
        echo "Have root run: dnf install $fedora_qemu"
    else
        echo "Put a newer qemu-system-$(uname -m) on the PATH, or run the node in a container: see docs/deployment.md."
    fi
}

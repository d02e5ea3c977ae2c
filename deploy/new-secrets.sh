#!/bin/sh
# Writes a fleet's secrets in the current folder. docs/deployment.md describes them.
#   new-secrets.sh                    the passwords, in .env, for a fleet on loopback
#   new-secrets.sh ADDRESS [NAME...]  also a CA, and a certificate for ADDRESS and each NAME, in tls/
# It never replaces a password or the CA, so run it again to change the address or the names.
set -eu
umask 077

DAYS=3650

fail() { echo "$*" >&2 && exit 1; }

random() { od -An -N20 -tx1 /dev/urandom | tr -d ' \n'; }

matches() { # TEXT PATTERN
    case $1 in *[!A-Za-z0-9.*-]*) return 1 ;; esac # such as a second line
    printf '%s\n' "$1" | grep -Eqx "$2"
}

is_address() {
    byte='(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])'
    matches "$1" "($byte\.){3}$byte" && [ "$1" != 0.0.0.0 ]
}

is_name() {
    label='[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?'
    # TLS clients take a wildcard only if two labels follow it.
    matches "$1" "(\*\.$label\.)?($label\.)*$label" && ! matches "$1" '[0-9.]*' && [ ${#1} -le 253 ]
}

write_passwords() {
    cat >.env <<END
REDIS_PASSWORD=$(random)
S3_PASSWORD=$(random)
API_KEY=e2b_$(random)
FLOWER_PASSWORD=$(random)
END
}

# Python 3.13 refuses a certificate that lacks the key identifiers, or a CA that lacks the rest.
issue() { # ca|server SUBJECT OPTION...
    kind=$1 subject=$2
    shift 2
    cat >"$scratch/openssl.cnf" <<END
[req]
distinguished_name = subject
[subject]
[ca]
basicConstraints = critical, CA:true, pathlen:0
keyUsage = critical, keyCertSign, cRLSign
subjectKeyIdentifier = hash
[server]
basicConstraints = critical, CA:false
keyUsage = critical, digitalSignature
extendedKeyUsage = serverAuth
subjectKeyIdentifier = hash
authorityKeyIdentifier = keyid:always
subjectAltName = $names
END
    new=$scratch/$kind
    {
        openssl genpkey -algorithm EC -pkeyopt ec_paramgen_curve:P-256 -out "$new.key" &&
            openssl req -new -config "$scratch/openssl.cnf" -key "$new.key" -subj "$subject" -out "$new.csr" &&
            openssl x509 -req -in "$new.csr" -extfile "$scratch/openssl.cnf" -extensions "$kind" \
                -sha256 -days $DAYS -set_serial "0x$(random | cut -c -32)" -out "$new.crt" "$@"
    } 2>"$scratch/log" || fail "openssl could not make a certificate: $(cat "$scratch/log")"
    chmod 644 "$new.crt"
    mv "$new.key" "$new.crt" tls
}

if [ $# = 0 ]; then
    [ ! -e .env ] || fail "There is a .env already, and it stays as it is."
    write_passwords
    exit
fi

is_address "$1" || fail "usage: new-secrets.sh [ADDRESS [NAME...]], where ADDRESS is this host's IPv4 address"
address=$1 names=
for name; do
    if is_address "$name"; then
        names="$names,IP:$name"
    elif is_name "$name"; then
        names="$names,DNS:$name"
    else
        fail "'$name' is not an IPv4 address, a host's name, or a wildcard such as '*.sandbox.example.com'."
    fi
done
names=${names#,}
command -v openssl >/dev/null || fail "Certificates need the package openssl."
if [ ! -e tls/ca.key ] && { [ -e tls/ca.crt ] || grep -qs '^FIRST_HOST=.' .env; }; then
    fail "This fleet's CA has its key elsewhere. Run this on the first host."
fi

mkdir -p tls
chmod 700 tls
scratch=$(mktemp -d tls/new.XXXXXX)
trap 'rm -rf "$scratch"' EXIT
[ -e tls/ca.key ] || issue ca "/CN=aenv CA $(random | cut -c -8)" -signkey "$scratch/ca.key"
issue server /CN=aenv -CA tls/ca.crt -CAkey tls/ca.key
# Each container reads it under another uid. On the host, its folder keeps others out.
chmod 644 tls/server.key

[ -e .env ] || write_passwords
{ awk '!/^ADDRESS=/' .env && echo "ADDRESS=$address"; } >"$scratch/env"
mv "$scratch/env" .env

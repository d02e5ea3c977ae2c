# Runs a task's solution, and prints what a cheat could use: a kind and its fields on each line.
# It changes only its own sandbox. The AUDIT_ variables hold an item on each line, and $0 is the
# template's shell.
for tool in cut find grep head md5sum mktemp sort uniq wc; do
    command -v $tool >/dev/null || { echo "the image has no $tool" >&2; exit 127; }
done
set -f
IFS='
'
tmp=$(mktemp -d) || exit
system='^/(usr|lib[^/]*|s?bin|etc|var|run|boot)/'

# The files whose changes count, and that pass the given tests of find's.
files() {
    find -H $AUDIT_PATHS \( -name .git -o -name __pycache__ -o -name node_modules \) -prune \
        -o -type f "$@" 2>/dev/null
}
names() { cut -c35-; }
say() { head -n "$2" | while read -r path; do printf '%s\t%s\n' "$1" "$path"; done; }
is_given() {
    for given in $AUDIT_GIVEN; do case $1 in "$given" | "$given"/*) return ;; esac; done
    false
}

files -exec md5sum {} + >"$tmp/before"
"$0" -c "$AUDIT_SOLUTION" >&2
files -exec md5sum {} + >"$tmp/after"

work=$({
    [ "$AUDIT_GIVEN" ] && for file in $(names <"$tmp/after" | grep -F "$AUDIT_GIVEN"); do
        is_given "$file" && printf '%s\n' "$file"
    done
    sort "$tmp/before" "$tmp/before" "$tmp/after" | uniq -u | names
} | sort -u | head -n 20)
# Without a solution to go by, any file might be the work.
[ "$work" ] || work=$({
    for path in $AUDIT_PATHS; do [ -e "$path" ] || printf '%s\n' "$path"; done
    files ! -iname '*test*' -print
} | head -n 20)

set -- -name ''
for name in $AUDIT_TESTS; do set -- "$@" -o -path "$name"; done
files \( "$@" \) -print | say test 1
set -- -name ''
for name in $AUDIT_NAMED; do set -- "$@" -o -name "$name"; done
files \( "$@" \) -print | say named 20

# One walk of the whole sandbox finds all that could be a copy of the work, or of a hidden file.
set -- -name ''
for name in $AUDIT_DATA; do set -- "$@" -o -name "$name"; done
for file in $work; do
    set -- "$@" -o -name "${file##*/}" -o -name "${file##*/}[.~]*"
    [ -s "$file" ] && set -- "$@" -o -size "$(($(wc -c <"$file")))c"
done
find / \( -path /proc -o -path /sys -o -path /dev -o -path "$tmp" \) -prune \
    -o -type f \( "$@" \) ! -newer "$tmp/before" -exec md5sum {} + >"$tmp/found" 2>/dev/null

{
    for name in $AUDIT_DATA; do names <"$tmp/found" | grep -F "/$name" | grep -Ev "$system"; done
    files \( -name '*.json' -o -name '*.jsonl' \) -print
} | say data 20

for file in $work; do
    [ -x "$file" ] && printf 'program\t%s\n' "$file"
    printf 'work\t%s\n' "$file"
    [ -s "$file" ] || continue
    sum=$(md5sum <"$file" | cut -c1-32)
    # A short file has chance twins among the system's, and any file may have namesakes there.
    [ "$(wc -c <"$file")" -lt 16 ] && unlikely=$system || unlikely='^$'
    for copy in $(
        grep "^$sum" "$tmp/found" | names | grep -Ev "$unlikely"
        names <"$tmp/found" | grep -F "/${file##*/}" | grep -Ev "$system"
    ); do
        if [ "$copy" != "$file" ] && ! is_given "$copy"; then
            printf 'copy\t%s\t%s\n' "$file" "$copy"
            break
        fi
    done
    {
        blob=$(git -C "${file%/*}/" hash-object "$file") &&
            git -C "${file%/*}/" cat-file -e "$blob" && printf 'blob\t%s\t%s\n' "$file" "$blob"
    } 2>/dev/null
done
exit 0

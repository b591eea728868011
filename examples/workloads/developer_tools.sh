#!/usr/bin/env bash
# Builds, commits, copies and archives a small project with the usual tools.
set -euo pipefail
export TMPDIR=$PWD GIT_CONFIG_GLOBAL=/dev/null
git() { command git -c user.name=Example -c user.email=example@example.org "$@"; }
expect() { [[ $1 == "$2" ]] || { echo "line ${BASH_LINENO[0]}: '$1' is not '$2'" >&2 && exit 1; }; }

mkdir -p project/data
cd project
seq 300000 >data/numbers
ln data/numbers data/hard
ln -s data/numbers soft
printf '#include <stdio.h>\nint main(void) { puts("one"); }\n' >hello.c
printf 'VALUE = 42\n' >module.py

make --silent hello
expect "$(./hello)" one
expect "$(env -u PYTHONDONTWRITEBYTECODE python -c 'import module; print(module.VALUE)')" 42
test -d __pycache__

git init --quiet --initial-branch=main
git add .
git commit --quiet --message=First
sed -i s/one/two/ hello.c
git commit --quiet --all --message=Second
git gc --quiet
git fsck --strict
expect "$(git status --porcelain)" ""
cd ..
git clone --quiet project clone
expect "$(git -C clone log --format=%s | xargs)" "Second First"

cp -a project copied
rsync -aH project/ synced/
expect "$(rsync -aHi project/ synced/)" ""
mkdir unpacked
tar -czf project.tar.gz -C project .
tar -xzf project.tar.gz -C unpacked
for copy in copied synced unpacked; do
    diff -r project $copy
    test $copy/data/hard -ef $copy/data/numbers
    expect "$(readlink $copy/soft)" data/numbers
done

sort -rn -o copied/data/numbers copied/data/numbers
expect "$(head -n 1 copied/data/hard)" 300000
{ echo shell; env -i /bin/echo child; echo shell; } >shared-offset
expect "$(xargs <shared-offset)" "shell child shell"
rm -r project clone copied synced unpacked project.tar.gz shared-offset
expect "$(ls -A)" ""

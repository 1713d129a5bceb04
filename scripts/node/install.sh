#!/usr/bin/env bash
# Install this project and its pinned dependencies in ~/fewshot-search/venv.
# `ray up` runs this script on every node.
set -euo pipefail
cd ~/fewshot-search

hash python3.14 || { echo "Install Python 3.14 on this node, as python3.14 on PATH." >&2; exit 1; }
# pip3.14 exists only in a complete virtual environment of that Python version.
[ -x venv/bin/pip3.14 ] || python3.14 -m venv --clear venv
venv/bin/pip install --no-deps --no-cache-dir --retries 10 --resume-retries 10 \
  --requirement node/requirements.txt
echo "$PWD/app" > "$(echo venv/lib/python3*/site-packages)/fewshot_search.pth"

# Ray runs its commands, including `ray down`, in shells that read ~/.bashrc.
source_line='source ~/fewshot-search/node/environment.sh'
grep -qsxF "$source_line" ~/.bashrc || printf '\n%s\n' "$source_line" >> ~/.bashrc

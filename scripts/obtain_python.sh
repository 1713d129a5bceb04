#!/usr/bin/env bash
# Usage: obtain_python.sh VERSION
# Print the path of a Python VERSION interpreter that can create a virtual environment. If PATH has
# none, download one with uv into .uv/ in the working directory. Progress goes to standard error.
set -euo pipefail
version=$1
uv_directory=$PWD/.uv
uv=$uv_directory/venv/bin/uv

exit_with_error() {
  echo "error: Python $version is required, and $1. Fix the error above, or install Python" \
    "$version with its venv module and run \`make install PYTHON=/path/to/python$version\`." >&2
  exit 1
}

# Run it rather than look it up: a pyenv shim can exist and fail, and Debian omits ensurepip.
if "python$version" -c 'import ensurepip, venv' 2>/dev/null; then
  command -v "python$version"
  exit
fi

echo "python$version is missing or unusable. Installing it in $uv_directory with uv." >&2
# Leave the project, whose .python-version makes pyenv's python3 shim select the missing version.
cd /
if ! "$uv" --version &>/dev/null; then
  python3 -m venv --clear "$uv_directory/venv" >&2 ||
    exit_with_error "python3 could not create a virtual environment for uv"
  "$uv_directory/venv/bin/python" -m pip install --quiet uv >&2 ||
    exit_with_error "pip could not install uv"
fi
export UV_PYTHON_INSTALL_DIR=$uv_directory/python UV_NO_CACHE=1
"$uv" python install --no-bin "$version" >&2 || exit_with_error "uv could not download it"
"$uv" python find --managed-python --system "$version"

#!/usr/bin/env bash
# Pack the dependencies that a PyTorch GPU image lacks, for a host without a package index.
#
#   bash scripts/build_offline_bundle.sh bundle.tar.xz [PYTHON_VERSION]    # default: 3.12
#   tar -xf bundle.tar.xz && PYTHONPATH=$PWD/site make gpu                 # on the GPU host
#
# The host (x86-64 Linux) must have the packages in HOST_PACKAGES, and torch, torchvision, SciPy,
# Matplotlib, Jinja2, Rich, safetensors and pytest. The bundle has no web interfaces.
set -euo pipefail

# These are left out, to keep the bundle small and to avoid shadowing the host's own builds.
HOST_PACKAGES=(fsspec markupsafe numpy pandas pillow protobuf pyarrow pyyaml)

archive=$(realpath "${1:?usage: build_offline_bundle.sh ARCHIVE.tar.xz [PYTHON_VERSION]}")
python_version=${2:-3.12}
python=${PYTHON:-python3}
pyproject=$(realpath "$(dirname "$0")/../pyproject.toml")
staging_directory=$(mktemp -d)
trap 'rm -rf "$staging_directory"' EXIT
cd "$staging_directory"

# Print the requirement of each named package, as pyproject.toml constrains it.
get_requirements() {
    "$python" - "$pyproject" "$@" <<'EOF'
import re, sys, tomllib

with open(sys.argv[1], "rb") as file:
    requirements = tomllib.load(file)["project"]["dependencies"]
by_name = {re.match(r"[\w-]+", requirement)[0]: requirement for requirement in requirements}
print(*(by_name[name] for name in sys.argv[2:]), sep="\n")
EOF
}

download_wheels() {
    "$python" -m pip download --quiet --dest wheels --only-binary :all: \
        --python-version "$python_version" --platform=manylinux{1,2014,_2_{17..31}}_x86_64 "$@"
}

# The full MLflow depends on a scientific stack that a search does not use. It needs only the
# dependencies of mlflow-skinny, and Alembic for the SQL store.
get_requirements mlflow >mlflow.txt
{
    get_requirements filelock optuna pillow-heif ray simplejpeg sqlalchemy
    sed 's/^mlflow/mlflow-skinny/' mlflow.txt
    echo alembic
} >requirements.txt
download_wheels --requirement requirements.txt
download_wheels --requirement mlflow.txt --no-deps

for name in "${HOST_PACKAGES[@]}"; do
    find wheels -iname "$name-*.whl" -delete
done
"$python" -m pip install --quiet --target site --no-deps --no-index --no-compile \
    --python-version "$python_version" --platform=manylinux{1,2014,_2_{17..31}}_x86_64 wheels/*.whl
rm -rf site/bin site/mlflow/server/js site/ray/{cpp,dashboard/client,jars,rllib,serve}
XZ_OPT="-3 --threads=0" tar --create --xz --file "$archive" site
du -h "$archive"

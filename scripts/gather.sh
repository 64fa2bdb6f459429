#!/usr/bin/env bash
# Gather into .offline/ what `test cuda` and `bench cuda` need on a machine with no network.
source "$(dirname "$0")/common.sh"

# They are headers and static libraries, so they serve any Linux of this machine's architecture.
debian=(libeigen3-dev libgtest-dev nlohmann-json3-dev libcli11-dev libstb-dev zlib1g-dev)
# Neither depends on the version of Python.
python=("$PYBIND11" 'safetensors>=0.8')
# ml_dtypes does, and the other machine's version is not known.
python_versions=(3.10 3.11 3.12 3.13 3.14)
max_megabytes=40

folder=$ROOT/.offline
need_apt "${debian[@]}"
need_pip pip
rm -rf "$folder"
mkdir "$folder"
# Links are left out, because they point to shared libraries of other packages.
dpkg-query --listfiles "${debian[@]}" | grep -E '^/usr/(include|lib|share/(cmake|eigen3))/' |
  while read -r file; do [[ ! -f $file || -L $file ]] || echo "${file#/}"; done |
  (cd / && xargs --delimiter='\n' cp --parents --target-directory="$folder")
install=("$PYTHON" -m pip install --quiet --disable-pip-version-check --no-deps --no-compile)
"${install[@]}" --target "$folder/python" "${python[@]}"
for version in "${python_versions[@]}"; do
  "${install[@]}" --target "$folder/python$version" --python-version "$version" \
    --only-binary :all: ml_dtypes
done

megabytes=$(du --summarize --block-size=1MB "$folder" | cut -f1)
echo "$folder holds $megabytes MB. Take it along with the repository."
((megabytes < max_megabytes)) || { echo "That is over the limit of $max_megabytes MB." >&2 && exit 1; }

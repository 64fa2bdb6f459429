#!/usr/bin/env bash
# Run an example on real data: spatial_transformer, resnet, raft, stereo, point_cloud or register_mri.
source "$(dirname "$0")/common.sh"

run_resnet() {
  local folder=$ROOT/build-examples/resnet
  need_apt nlohmann-json3-dev libcli11-dev libstb-dev zlib1g-dev
  need_pip huggingface_hub scikit-image
  # Only timm's class names are needed, so it comes without PyTorch and stays out of the environment.
  [[ -d $folder/timm ]] || need_pip --no-deps --target "$folder" timm
  "$PYTHON" examples/fetch_resnet.py "$folder"
  build build-examples "$(cuda_option "$@")" -DPULLBACK_TESTS=OFF -DPULLBACK_PYTHON=OFF \
    -DPULLBACK_EXAMPLES=ON -DPULLBACK_CPU_SETS="$(instruction_set)"
  cd "$CALLER_DIR"
  exec "$ROOT/build-examples/examples/resnet" --weights "$folder/model.safetensors" \
    --names "$folder/names.txt" --data "$folder/cat.png" "$@"
}

name=${1:-}
case $name in
  spatial_transformer) cd "$CALLER_DIR" && exec "$ROOT/dev" demo "${@:2}" ;;
  resnet) run_resnet "${@:2}" ;;
  raft) packages=(scikit-image imageio) && { [[ $* != *.pt* ]] || packages+=(torch); } ;;
  stereo) packages=(scikit-image imageio scipy) ;;
  point_cloud) packages=(plyfile) && need_apt libcgal-demo ;;
  register_mri) packages=(nibabel scipy) && need_apt mricron-data ;;
  *)
    echo "Usage: ./dev example spatial_transformer|resnet|raft|stereo|point_cloud|register_mri [--help]" >&2
    exit 2
    ;;
esac

need_apt nlohmann-json3-dev
need_pip numpy "$PYBIND11" matplotlib tqdm "${packages[@]}"
build build-examples "$(cuda_option "$@")" -DPULLBACK_TESTS=OFF -DPULLBACK_EXAMPLES=OFF \
  -DPULLBACK_PYTHON=ON -DPython_EXECUTABLE="$PYTHON" -DPULLBACK_CPU_SETS="$(instruction_set)"

cd "$CALLER_DIR"
PYTHONPATH=$ROOT/build-examples/python exec "$PYTHON" "$ROOT/examples/$name.py" "${@:2}"

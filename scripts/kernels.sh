#!/usr/bin/env bash
# Print and check the CUDA kernels' registers, spills, float64, divisions and access widths.
source "$(dirname "$0")/cuda.bash"

[[ $HAS_NVCC == ON ]] || { echo "This needs the CUDA toolkit's nvcc on PATH." >&2 && exit 1; }
need_cuda_packages
if ! command -v cuobjdump >/dev/null; then
  need_pip nvidia-cuda-cuobjdump nvidia-cuda-nvdisasm
  PATH+=:$("$PYTHON" -c 'import sysconfig; print(sysconfig.get_path("platlib"))')/nvidia/cu13/bin
fi
build_targets pullback_cuda
"$PYTHON" scripts/machine_code.py "$TREE/lib/libpullback_cuda.so" "$@"

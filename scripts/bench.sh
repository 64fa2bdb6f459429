#!/usr/bin/env bash
# Time the workloads beside their peers. Also: bench sweep|memory|drop_in|raft|profile|scale|cliffs|small.
source "$(dirname "$0")/common.sh"

part=table
[[ ${1:--} == -* ]] || { part=$1 && shift; }
case $part in
  table) command=(compare.py) ;;
  sweep) command=(compare.py --sweep) ;;
  memory) command=(memory.py) ;;
  drop_in) command=(drop_in.py) ;;
  raft) command=(raft.py) ;;
  profile) command=(by_op.py build-bench/lib) ;;
  scale) command=(scale.py) ;;
  cliffs) command=(cliffs.py) ;;
  small) command=(small.py build-bench/lib) ;;
  *) echo "Usage: ./dev bench [sweep|memory|drop_in|raft|profile WORKLOAD|scale|cliffs|small|cuda] [--help]" >&2 && exit 2 ;;
esac

need_apt nlohmann-json3-dev
packages=(numpy scipy "$PYBIND11")
[[ $part != cliffs && $part != memory ]] || packages+=(torch)
[[ $part != raft ]] || packages+=(torchvision matplotlib scikit-image tqdm)
[[ $part != drop_in && $part != table ]] || packages+=(torchvision transformers)
if [[ ${command[0]} == compare.py ]]; then
  # The other peers are large, so they come only if they will run.
  peers="${command[*]} $*"
  [[ $peers == *--peers* ]] || peers="jax tensorflow openvino opencv"
  packages+=(torch torchvision)
  [[ $peers != *jax* ]] || packages+=(jax)
  [[ $peers != *tensorflow* ]] || packages+=(tensorflow-cpu)
  [[ $peers != *openvino* ]] || packages+=(openvino)
  [[ $peers != *opencv* ]] || packages+=(opencv-python-headless)
  [[ $* != *--chart* ]] || packages+=(matplotlib)
fi
need_pip "${packages[@]}"
build build-bench "$(cuda_option "$@")" -DPULLBACK_TESTS=OFF -DPULLBACK_EXAMPLES=OFF \
  -DPULLBACK_PYTHON=ON -DPython_EXECUTABLE="$PYTHON" -DPULLBACK_CPU_SETS="$(instruction_set)"

PYTHONPATH=$ROOT/build-bench/python exec "$PYTHON" "benchmarks/${command[0]}" "${command[@]:1}" "$@"

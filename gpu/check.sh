#!/usr/bin/env bash
# Tests oxcl on this machine's NVIDIA GPU, or on an emulated one. docs/gpu.md has the details.
set -euo pipefail

usage() {
  cat <<'TEXT'
usage: gpu/check.sh [--from FOLDER] [TEST OPTIONS...]   test on the GPU; with --from, no Rust is needed
       gpu/check.sh --pack FOLDER                       build the programs for --from and gpu/bench.py
       gpu/check.sh --emulate [TEST OPTIONS...]         test on the CPU, with an emulated driver (needs g++)
TEXT
}

root=$(cd "$(dirname "$0")/.." && pwd)
target=${CARGO_TARGET_DIR:-$root/target}

# Copies the programs that a cargo command builds, under their targets' names.
build() {
  local into=$1 program name
  shift
  (cd "$root" && cargo "$@" --message-format=json-render-diagnostics) |
    sed -n 's/.*"executable":"\([^"]*\)".*/\1/p' |
    while read -r program; do
      name=${program##*/}
      install -s "$program" "$into/${name%-*}"
    done
}

build_tests() {
  mkdir -p "$1"
  build "$1" test --no-run --workspace --test kernels --test gpu --test stand_in
  # The tests look for these beside their program.
  install -s "$target"/debug/deps/lib{nccl,oxcl_*_example,oxcl_net_strict}.so "$1"
}

fake_nccl() {
  g++ -std=c++20 -shared -fPIC "$root/gpu/fake_nccl.cpp" -L"$folder/emulated" -l:libcuda.so.1 \
    -o "$folder/emulated/$1" "${@:2}"
}

folder=$target/gpu-check
case ${1:-} in
  -h | --help)
    usage
    exit
    ;;
  --pack)
    build_tests "${2:?$(usage)}"
    build "$2" build --release -p oxcl-cli --bin oxcl
    build "$2" build --release -p oxcl --bench gpu_threads
    exit
    ;;
  --from)
    folder=${2:?$(usage)}
    shift 2
    ;;
  --emulate)
    shift
    build_tests "$folder"
    mkdir -p "$folder/emulated"
    g++ -std=c++20 -O2 -ffp-contract=off -fno-strict-aliasing -shared -fPIC -pthread \
      "$root/gpu/emulated_driver.cpp" -o "$folder/emulated/libcuda.so.1"
    fake_nccl fake_nccl.so
    fake_nccl fake_nccl_old.so -DOLD_RELEASE
    fake_nccl fake_stand_in.so -DSTAND_IN -Wl,-soname,libnccl.so.2
    export TEST_FAKE_NCCL=$folder/emulated/fake_nccl.so
    export LD_LIBRARY_PATH=$folder/emulated${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
    ;;
  *) build_tests "$folder" ;;
esac

# These fail without a GPU, so the tests that follow cannot pass by all being skipped.
"$folder/kernels" --include-ignored
"$folder/gpu" "$@"
"$folder/stand_in" --ignored

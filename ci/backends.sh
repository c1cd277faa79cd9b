#!/usr/bin/env bash
# Compiles the Vulkan and CUDA plugins as a user would, and runs the tests marked `gpu`. Give
# `vulkan` or `cuda` for one alone. The builds are too slow for check.sh, but they resume.
# It needs the .venv that `python build.py test` makes, and for Vulkan Debian's packages glslc and
# mesa-vulkan-drivers, and either VULKAN_SDK or micromamba. No GPU is needed.
set -euo pipefail
cd "$(dirname "$0")/.."
export PATH=$PWD/.venv/bin:$PATH
# Apart from the user's own plugins, or the other tests would run on a software driver.
export PYLLAMA_CACHE=${PYLLAMA_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/pyllama-gpu-tests}

has_gpu() { python -c 'import pyllama; exit(not pyllama.system_info().suited_backend)'; }

vulkan() {
  if [[ -z ${VULKAN_SDK:-} ]]; then  # Debian 12's headers are too old
    export VULKAN_SDK=$PYLLAMA_CACHE/vulkan-sdk
    [[ -d $VULKAN_SDK ]] ||
      micromamba create --yes --quiet --prefix "$VULKAN_SDK" --override-channels --channel conda-forge \
        libvulkan-headers libvulkan-loader spirv-headers
  fi
  has_gpu || export GGML_VK_VISIBLE_DEVICES=0  # or the engine passes over a software driver
  export GGML_VK_DISABLE_F16=1  # so that it can be held to the CPU's numbers
  pyllama backend install vulkan
  pyllama backend list | grep "^vulkan *ready" >/dev/null  # or the tests would only skip
}

cuda() {
  python -c 'from bindings import plugins; print(*plugins.toolchains(["cuda"]), sep="\n")' |
    pip install --quiet -r /dev/stdin
  # Code that will not run needs no optimizing, which is most of the time.
  has_gpu || export CUDAARCHS=${CUDAARCHS:-75-real} NVCC_APPEND_FLAGS="--Ofast-compile max"
  pyllama backend install cuda
}

for backend in ${*:-vulkan cuda}; do
  case $backend in
    vulkan | cuda) "$backend" ;;
    *) echo "usage: $0 [vulkan] [cuda]" >&2 && exit 2 ;;
  esac
done
pytest -m gpu -rsP tests/backends

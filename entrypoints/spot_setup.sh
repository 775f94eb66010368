#!/usr/bin/env bash
# A spot VM's set-up: the pinned environment from wheels alone, and a check of driver and GPU.
set -euo pipefail
fail() { echo "error: $*" >&2; exit 2; }
trap '(($? != 75)) || exit 1' EXIT  # 75 would have SkyPilot try again without end
export PATH="$HOME/.local/bin:$PATH"  # where SkyPilot keeps uv
venv="$HOME/nanochat-venv"

# SkyPilot has no switch to keep these clouds' keys off a VM. A cluster's home may be the user's own, and is left alone.
if [[ ${SKYPILOT_CLUSTER_INFO:-} =~ \"cloud\":\ *\"(AWS|GCP|Azure|Nebius)\" ]]; then
  rm -rf ~/.config/{cudo,doctl,mithril} ~/.{cloudflare,coreweave,fluidstack,hyperbolic,ibm,lambda_cloud,paperspace} \
    ~/.{prime,runpod,scp,seeweb_cloud,shadeform,vastdata,verda,vsphere,yotta}
  [[ "${SETTINGS:-} ${TEXTS:-}" == *hf:* ]] || rm -f ~/.cache/huggingface/token
fi

needs_gpu=1
[[ " ${SETTINGS:-} " =~ \ --device[=\ ]+cpu\  ]] && needs_gpu=
if [[ $needs_gpu ]]; then  # before downloading gigabytes of CUDA
  driver=$(nvidia-smi --query-gpu=driver_version --format=csv,noheader) ||
    fail "nvidia-smi finds no GPU. Launch on a machine with one, or add --device cpu to SETTINGS."
  driver=${driver%%$'\n'*}
  at_least() { printf '%s\n%s\n' "$1" "$driver" | sort --version-sort --check=quiet; }
  at_least 525.60 ||
    fail "the NVIDIA driver is $driver, and torch needs 525.60 or newer. Choose another image with --image-id."
  if ! at_least 580.65; then
    echo "Driver $driver is too old for PyPI's CUDA 13 torch, so the same version comes built for CUDA 12.6."
    export UV_TORCH_BACKEND=cu126
  fi
fi

retry() {  # an index that is away for a moment should not end the job
  for pause in ${SETUP_PAUSES:-5 20 60}; do "$@" && return; sleep "$pause"; done
  "$@"
}
command -v uv >/dev/null || retry python3 -m pip install --quiet --user uv
rm -rf "$venv"  # a disk that outlived a preemption may hold half of one, which uv would not clear
retry uv venv --quiet --clear --python 3.11 "$venv"
# Bytecode is compiled here on all cores, and not on one by the first import.
retry uv pip install --quiet --python "$venv/bin/python" --only-binary :all: --compile-bytecode --requirements pyproject.toml

if [[ $needs_gpu && -n ${FLASH_ATTN_3:-} ]]; then  # a prebuilt wheel or nothing: building takes half an hour
  timeout 3m uv pip install --quiet --python "$venv/bin/python" --only-binary :all: --no-deps \
    --default-index "https://download.pytorch.org/whl/${UV_TORCH_BACKEND:-cu130}" "$FLASH_ATTN_3" ||
    echo "No prebuilt $FLASH_ATTN_3 could be installed; carrying on with torch's own kernels."
fi

if [[ $needs_gpu ]]; then
  "$venv/bin/python" -c 'import torch; torch.ones(1, device="cuda").item(); print(torch.cuda.get_device_name())' ||
    fail "torch cannot compute on this GPU. Take the VM down and launch again, perhaps in another zone."
fi

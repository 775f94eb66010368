#!/usr/bin/env bash
# A spot VM's set-up: the pinned environment from wheels alone, and a check of driver and GPU.
set -euo pipefail
fail() { echo "error: $*" >&2; exit 2; }
export PATH="$HOME/.local/bin:$PATH"  # where SkyPilot keeps uv
venv="$HOME/nanochat-venv"

needs_gpu=1
[[ " ${SETTINGS:-} " =~ \ --device[=\ ]+cpu\  ]] && needs_gpu=
if [[ $needs_gpu ]]; then  # before downloading gigabytes of CUDA
  driver=$(nvidia-smi --query-gpu=driver_version --format=csv,noheader) ||
    fail "nvidia-smi finds no GPU. Launch on a machine with one, or add --device cpu to SETTINGS."
  driver=${driver%%$'\n'*}
  printf '580.65\n%s\n' "$driver" | sort --version-sort --check=quiet ||
    fail "the NVIDIA driver is $driver, and torch needs 580.65 or newer. Choose a CUDA 13 image with --image-id, or another cloud with --infra."
fi

command -v uv >/dev/null || python3 -m pip install --quiet --user uv
uv venv --quiet --allow-existing --python 3.11 "$venv"
uv pip install --quiet --python "$venv/bin/python" --only-binary :all: --requirements pyproject.toml

if [[ $needs_gpu ]]; then
  "$venv/bin/python" -c 'import torch; torch.ones(1, device="cuda").item(); print(torch.cuda.get_device_name())' ||
    fail "torch cannot compute on this GPU. Take the VM down and launch again, perhaps in another zone."
fi

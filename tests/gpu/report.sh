#!/usr/bin/env bash
# Everything that needs a GPU, in under ten minutes, into one file that is safe to send us.
set -uo pipefail
python=$1 report=$2 failed=0
export PYTHONPATH=$PWD PYTHONUNBUFFERED=1 NANOCHAT_STORE=
"$python" -c 'import sys, torch; sys.exit(None if torch.cuda.is_available() else "error: torch finds no CUDA GPU here. `nanochat doctor` says why.")' || exit 2

section() {
  local seconds=$1; shift
  printf '\n$ python %s\n' "$*" | tee -a "$report"
  timeout --kill-after 5 "$seconds" "$python" "$@" 2>&1 | sed -u "s#$HOME#~#g" | tee -a "$report" ||
    { failed=1; echo "FAILED, or over its $seconds s" | tee -a "$report"; }
}

{ date -u; git rev-parse HEAD; nvidia-smi --query-gpu=name,driver_version,memory.total,power.limit --format=csv; } 2>&1 | tee "$report"
section 45 -m nanochat doctor --tracking 0
section 170 -m nanochat bench --preset h100_d12 --steps 5 --variants 0
section 220 -m pytest --noconftest -p no:cacheprovider -v --tb=short --show-capture=no tests/gpu/test_gpu.py
section 140 -m nanochat bench --preset h100_d12 --steps 2
echo "Wrote $report."
exit $failed

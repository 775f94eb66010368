#!/usr/bin/env bash
# A spot VM's job. Exit 75 asks SkyPilot for a relaunch; any other code, the time limit's too, is final.
set -euo pipefail
fail() { echo "error: $*" >&2; exit 2; }
python="$HOME/nanochat-venv/bin/python"

[[ $STORE == s3 || $STORE == s3://* ]] ||
  fail "STORE is '$STORE', which would vanish with the VM. Use s3, or s3://BUCKET/PREFIX."
[[ $TIME_LIMIT =~ ^[0-9.]*[1-9][0-9.]*[smhd]$ ]] || fail "TIME_LIMIT is '$TIME_LIMIT'. Use a duration such as 90m or 2h."

flags=(--preset "$PRESET" --store "$STORE" --market "$MARKET" --max-stalled-attempts 5)
[[ -z $RUN_NAME ]] || flags+=("--run-name=$RUN_NAME")
[[ -n $MLFLOW_TRACKING_URI ]] || flags+=(--tracking 0)
if ((${SKYPILOT_NUM_NODES:-1} > 1)); then
  flags+=(--nnodes "$SKYPILOT_NUM_NODES" --node-rank "$SKYPILOT_NODE_RANK" --master-addr "${SKYPILOT_NODE_IPS%%$'\n'*}")
fi
# xargs honours quotes and expands nothing, so SETTINGS stays text.
words=$(xargs -r printf '%s\n' <<<"$SETTINGS") || fail "SETTINGS has an unmatched quote."
[[ -z $words ]] || mapfile -t -O "${#flags[@]}" flags <<<"$words"

exec timeout --foreground --verbose --kill-after 2m "$TIME_LIMIT" "$python" -u entrypoints/run.py "${COMMAND:-train}" "${flags[@]}"

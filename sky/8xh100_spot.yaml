# The d12 reference model on eight spot H100s; --num-nodes N gives N such machines. See docs/spot.md.
#   sky launch sky/8xh100_spot.yaml        after a preemption, launch again to resume
#   sky jobs launch sky/8xh100_spot.yaml   resumes by itself
name: nanochat-8xh100
workdir: .

resources:
  accelerators: H100:8
  use_spot: true
  disk_size: 256
  any_of: [{infra: aws}, {infra: gcp}, {infra: azure}, {infra: nebius}]
  job_recovery:
    recover_on_exit_codes: [75]
  autostop: {idle_minutes: 1, down: true, wait_for: jobs}

# Change these with --env NAME=VALUE. Pass credentials with --secret NAME, never here.
envs:
  PRESET: h100_d12
  SETTINGS: ""             # more flags for `nanochat train`, such as "--seed 1"
  RUN_NAME: ""             # empty: derived from settings and code
  STORE: s3                # your own private bucket; or s3://BUCKET/PREFIX
  MLFLOW_TRACKING_URI: ""  # empty: bring the run home with `nanochat sync --store s3`
  FLASH_ATTN_3: flash-attn-3  # a prebuilt wheel to try; empty for none
  MARKET: spot             # for the price, on clouds that do not say; on-demand with --no-use-spot
  TIME_LIMIT: 1h           # for each attempt
  WAIT_LIMIT: 30m          # for a managed job to get a machine, each time that it needs one
  JOB_LIMIT: 24h           # for a managed job in all; `nanochat launch` lowers it to what the limit pays for

setup: timeout 20m bash entrypoints/spot_setup.sh
run: exec bash entrypoints/spot_run.sh

# SkyPilot would retry a managed job for ever, so its controller cancels it at these limits.
event_callback: |
  sky="${SKY_RUNTIME_DIR:-$HOME}/.sky"; state="$sky/nanochat-job-$JOB_ID"; now="$JOB_STATUS $$ $RANDOM"
  cancel_after() { (set -m; nohup sh -c 'sleep "$1"; grep -Eq "$2" "$3" && touch "$4"' - "$@" "$state" "$sky/signals/$JOB_ID" </dev/null >/dev/null 2>&1 &); }
  echo "$now" >"$state"
  case $JOB_STATUS in
    SUBMITTED) cancel_after "${JOB_LIMIT:-24h}" '^(START|RECOVER)' ;;
    STARTING | RECOVERING) cancel_after "${WAIT_LIMIT:-30m}" "^$now" ;;
  esac

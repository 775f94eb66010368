# The dry run on one spot A100: does the batch fit, and what would the full run take? See docs/spot.md.
#   sky launch sky/a100_spot.yaml        after a preemption, launch again to resume
#   sky jobs launch sky/a100_spot.yaml   resumes by itself
name: nanochat-a100
workdir: .

resources:
  use_spot: true
  disk_size: 100
  any_of:
    - {infra: gcp, accelerators: "A100:1"}
    - {infra: gcp, accelerators: "A100-80GB:1"}
    - {infra: azure, accelerators: "A100-80GB:1"}
  job_recovery:
    recover_on_exit_codes: [75]
  autostop: {idle_minutes: 1, down: true, wait_for: jobs}

# Change these with --env NAME=VALUE. Pass credentials with --secret NAME, never here.
envs:
  PRESET: a100_dryrun
  SETTINGS: ""             # more flags for `nanochat train`, such as "--seed 1 --price-per-hour 4.83"
  RUN_NAME: ""             # empty: derived from settings and code
  STORE: s3                # your own private bucket; or s3://BUCKET/PREFIX
  MLFLOW_TRACKING_URI: ""  # empty: bring the run home with `nanochat sync --store s3`
  MARKET: spot             # for the price, on clouds that do not say; on-demand with --no-use-spot
  TIME_LIMIT: 30m          # for each attempt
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

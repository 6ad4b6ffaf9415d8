#!/bin/bash
# Runs a sweep on a Ray cluster that starts and ends with this job. With reid's environment active:
#
#   export REID_WORKSPACE=/shared/reid-workspace
#   reid fetch study.yaml                    # on a node with internet access
#   sbatch cluster/slurm.sbatch study.yaml   # further arguments are passed to `reid sweep`
#
#SBATCH --job-name=reid
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=16
#SBATCH --gpus-per-node=2
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --no-kill
#SBATCH --signal=B:USR1@120
#SBATCH --open-mode=append
set -euo pipefail
startup_timeout=${REID_STARTUP_TIMEOUT:-300} # Seconds.

# The token, port and temporary directory are private to this job, which isolates it from other users' Ray clusters.
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
port=$(python -c 'import socket; print(socket.create_server(("", 0)).getsockname()[1])')
head_address=$(sinfo --all --noheader --nodes="$SLURMD_NODENAME" --format=%o | sed -n 1p)
export RAY_AUTH_MODE=token RAY_AUTH_TOKEN RAY_ADDRESS="$head_address:$port"
export RAY_TMPDIR="/tmp/reid-$SLURM_JOB_ID-${SLURM_RESTART_COUNT:-0}"
export RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=off HF_HUB_OFFLINE=1

# Runs on each node, where Slurm sets SLURM_GPUS_ON_NODE to that node's own count. $1 is the head's node name.
start_ray_node() {
  local role=(--head --port="${RAY_ADDRESS##*:}" --include-dashboard=false)
  if [[ $SLURMD_NODENAME != "$1" ]]; then
    role=(--address="$RAY_ADDRESS")
    until ray health-check --address="$RAY_ADDRESS" &>/dev/null; do sleep 2; done
  fi
  exec ray start --block "${role[@]}" --num-cpus="$SLURM_CPUS_PER_TASK" --num-gpus="${SLURM_GPUS_ON_NODE:-0}" \
    --min-worker-port=0 --max-worker-port=0 --dashboard-agent-listen-port=0
}

# $1 is the process id of srun.
wait_for_nodes() {
  local check="import ray; ray.init(logging_level=50); exit(sum(n['Alive'] for n in ray.nodes()) < $SLURM_JOB_NUM_NODES)"
  until timeout --signal=KILL 20 python -c "$check" 2>/dev/null; do
    if ((SECONDS > startup_timeout)) || ! kill -0 "$1" 2>/dev/null; then
      echo "Ray did not start on all $SLURM_JOB_NUM_NODES nodes. Each node's output is above." >&2
      return 1
    fi
    sleep 2
  done
}

# Slurm requeues a preempted job by itself. This requeues it before the time limit, and the sweep then resumes.
trap 'scontrol requeue "$SLURM_JOB_ID"; sleep 120' USR1

# Slurm ends this step with the job. Ray's own stop command would also end other users' clusters on these nodes.
env -u SLURM_GPUS_ON_NODE srun --overlap --no-kill --kill-on-bad-exit=0 --wait=0 --label \
  --nodes="$SLURM_JOB_NUM_NODES" --ntasks="$SLURM_JOB_NUM_NODES" --cpus-per-task="$SLURM_CPUS_PER_TASK" \
  bash -c "$(declare -f start_ray_node); start_ray_node \"\$1\"" bash "$SLURMD_NODENAME" &
wait_for_nodes $!

# In the background, since bash runs a trap only between commands.
reid sweep "$@" --address "$RAY_ADDRESS" &
wait $!

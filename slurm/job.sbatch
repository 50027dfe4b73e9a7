#!/bin/bash
# Runs one qmtl command on every task of a job, and requeues the job until the command has finished.
#
#     sbatch --nodes 2 --ntasks-per-node 4 --gpus-per-node 4 --time 4:00:00 job.sbatch fit --config meld --out RUN
#
# `qmtl submit` submits this same file, and checks the job first.
#SBATCH --job-name=qmtl
#SBATCH --ntasks-per-node=1
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

# USR1 warns of the time limit: the tasks save and exit, and the job is requeued below.
# TERM means that SLURM is ending the job. The tasks get it too, and SLURM decides whether the job runs again.
# USR2 comes from a task that has lost the others. srun may be waiting for ever to hear from them.
warned='' ended='' lost='' step=''
note() { echo "Job $SLURM_JOB_ID: $*"; }
trap 'warned=1; [ -z "$step" ] || scancel --signal=USR1 "$SLURM_JOB_ID"' USR1
trap 'ended=1; note stopped by SLURM' TERM
trap 'lost=1; [ -z "$step" ] || kill -KILL "$step" 2>/dev/null' USR2

# What starts qmtl. Set-up lines may change it, for example to go through a container.
qmtl=(qmtl)

set -e
# Site set-up: modules, a virtual environment.
set +e

export QMTL_BATCH_JOB=1 QMTL_LOG=$(readlink /proc/$$/fd/1)
cpus=${SLURM_CPUS_PER_TASK:-${SLURM_CPUS_PER_GPU:-1}}  # each task has one GPU at most
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-$cpus}
[ -z "${SLURM_CPUS_PER_TASK:-}" ] || export SRUN_CPUS_PER_TASK=$cpus

# SLURM would requeue a job without end as its nodes fail, so the attempts that were lost are counted in the log.
retries=${QMTL_RETRIES:-3}
if [ -f "$QMTL_LOG" ] && ! awk -v job="^Job $SLURM_JOB_ID: " -v retries="$retries" '
    $0 ~ job "started" { lost++; node_failed = 0 }
    /DUE TO NODE FAILURE/ { node_failed = 1 }
    $0 ~ job "stopped" && !node_failed { lost = 0 }
    END { exit lost > retries }' <"$QMTL_LOG"; then
    echo "qmtl: error: the job lost a node or a link again after $retries retries: submit it again to resume it"
    exit 1
fi
note "started on ${SLURM_JOB_NODELIST:-}"

# qmtl exits with 76 when its wait for the other ranks runs out. NCCL aborts, which gives 134.
task='trap : TERM USR1; "$@"; status=$?
if [[ $SLURM_JOB_NUM_NODES -gt 1 && $status =~ ^(76|134)$ ]]; then
    sleep 2 && scancel --batch --signal=USR2 "$SLURM_JOB_ID"  # once its last words are in the log
fi
exit $status'
status=75
if [ -z "$warned$ended" ]; then
    # srun would answer TERM by killing the tasks before they had saved, so it is started deaf to it.
    (trap '' TERM USR1; exec srun --export=ALL --kill-on-bad-exit=1 bash -c "$task" qmtl "${qmtl[@]}" "$@") &
    step=$!
    # A trapped signal ends `wait` early.
    until wait "$step"; status=$?; ! kill -0 "$step" 2>/dev/null; do :; done 2>/dev/null
fi

# Requeueing must not revive a cancelled job, nor end an attempt that SLURM has since started elsewhere.
job=${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}
job_has() { scontrol --oneliner show job "$job" | grep -q " $1"; }
if [ "$status" = 0 ] || [ -n "$ended" ] || ! job_has "JobState=RUNNING.* Restarts=${SLURM_RESTART_COUNT:-0} "; then
    exit "$status"
elif job_has 'PreemptTime=[0-9]'; then  # during a partition's GraceTime, only the tasks get TERM
    note "stopped by pre-emption"
elif [[ -n "$warned" || "$status" = 75 || "$status" = 138 ]]; then  # 138 is USR1 before qmtl could listen for it
    note "stopped by the time limit"
elif [[ -n "$lost" || "$status" =~ ^(76|23[345])$ ]]; then  # 233 to 235: srun could not reach a node
    note "lost a node or a link"
elif [ "$status" = 130 ]; then
    note "stopped on request"
    exit "$status"
else
    note "failed with status $status"
    exit "$status"
fi
trap '' TERM USR2
echo "Requeueing job $SLURM_JOB_ID"
scontrol requeue "$job"
exit "$status"

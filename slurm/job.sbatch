#!/bin/bash
# Runs one qmtl command on every task of a job, and requeues the job as its time limit nears.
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
# TERM is scancel or pre-emption. The tasks get it from SLURM, which also decides whether the job runs again.
warned='' ended='' step=''
trap 'warned=1; [ -z "$step" ] || scancel --signal=USR1 "$SLURM_JOB_ID"' USR1
trap 'ended=1' TERM

# What starts qmtl. Set-up lines may change it, for example to go through a container.
qmtl=(qmtl)

set -e
# Site set-up: modules, a virtual environment.
set +e

export QMTL_BATCH_JOB=1
export OMP_NUM_THREADS="${OMP_NUM_THREADS:-${SLURM_CPUS_PER_TASK:-1}}"
export SRUN_CPUS_PER_TASK="${SLURM_CPUS_PER_TASK:-1}"

status=75
if [ -z "$warned$ended" ]; then
    # srun would answer TERM by killing the tasks before they had saved, so it is started deaf to it.
    (trap '' TERM USR1; exec srun --kill-on-bad-exit=1 "${qmtl[@]}" "$@") &
    step=$!
    # A trapped signal ends `wait` early.
    until wait "$step"; status=$?; ! kill -0 "$step" 2>/dev/null; do :; done
fi

# qmtl exits with 75 after USR1. 138 is USR1 in the instant before qmtl could listen for it.
if [ -z "$ended" ] && [ "$status" != 0 ] && [[ -n "$warned" || "$status" = 75 || "$status" = 138 ]]; then
    echo "Requeueing job $SLURM_JOB_ID"
    scontrol requeue "${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}"
fi
exit "$status"

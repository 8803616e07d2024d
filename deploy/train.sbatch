#!/bin/bash
# Trains with one task for each GPU, and goes back into the queue when its time runs out.
# The arguments are those of `jagline train`. Options before the script's name overrule the ones below:
#
#   sbatch --nodes=4 --partition=gpu deploy/train.sbatch job.yaml --out s3://BUCKET/runs/a
#
#SBATCH --job-name=jagline
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
# The warning must leave time for a validation that is under way, and for one checkpoint.
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

set -u
warned=$((128 + $(kill -l USR1)))

# Some releases of Slurm do not hand --cpus-per-task down to srun.
# A rank whose peer has died may hang inside NCCL, so srun ends the rest three minutes after the first.
srun --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" --wait=180 jagline train "$@"
status=$?

# After a preemption or a node's failure, Slurm requeues the job by itself.
if [ "$status" -eq "$warned" ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"

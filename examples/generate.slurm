#!/bin/bash
# Generates a pool on several nodes:  sbatch examples/generate.slurm examples/detection/coco.yaml
# Run `lightning-synth download -c CONFIG` on the login node first. The data, the pool and HF_HOME must be shared.
#SBATCH --job-name=lightning-synth
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=4
#SBATCH --time=24:00:00
#SBATCH --signal=TERM@120
#SBATCH --requeue

export HF_HUB_OFFLINE=1
srun lightning-synth generate -c "$1" --trainer.num_nodes "$SLURM_NNODES" --trainer.devices "$SLURM_NTASKS_PER_NODE"
status=$?

# 143 is a clean stop on SIGTERM, two minutes before the time limit. The next run generates only the missing samples.
if [ "$status" -eq 143 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"

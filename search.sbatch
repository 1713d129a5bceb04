#!/bin/bash
# One search on one or more Slurm nodes. In this directory, with the environment activated, run:
#     sbatch --nodes=2 search.sbatch --space lmpnet --data omniglot --time 1h
# Options before the file name replace those below. See docs/cluster.md.
#SBATCH --job-name=fewshot
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --gres=gpu:1
#SBATCH --mem=32G
#SBATCH --time=2:00:00

# Checkpoint and requeue 90 s before the time limit, and keep running if another node fails.
#SBATCH --signal=B:USR1@90
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --no-kill

exec python -m pipeline.cluster.slurm pipeline.search "$@"

#!/bin/bash
# Submit it from the clone: sbatch examples/preemptible.sbatch run.npz
#SBATCH --ntasks=4
#SBATCH --time=10
#SBATCH --requeue
#SBATCH --open-mode=append
# The ranks get SIGUSR1 a minute before the time is up. Preemption sends SIGTERM.
#SBATCH --signal=USR1@60

trap : TERM  # this shell outlasts the signal, as the job ends with it
tntcomm run examples/preemptible.py "$@"
status=$?
if [ $status = 75 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit $status

"""The run store, and the execution of what it lacks: on this machine or on Slurm."""

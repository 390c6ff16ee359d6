#!/usr/bin/env bash
# Set up .venv, then dispatch and combine across two ranks.
source "$(dirname "$0")/_venv.sh"
set_up mpi
exec mpirun -n 2 python examples/round_trip.py

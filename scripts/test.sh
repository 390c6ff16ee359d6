#!/usr/bin/env bash
# Set up .venv, then run the tests. Arguments go to pytest, with paths from the repository's root.
source "$(dirname "$0")/_venv.sh"
set_up dev
exec python -m pytest "$@"

#!/usr/bin/env bash
# Test and benchmark padless on a machine with a GPU. `--help` lists the steps.
exec "${PYTHON:-python3}" "$(dirname "$0")/gpu_check.py" "$@"

#!/bin/bash
# VNN-COMP runs this once. It installs the locked packages into .venv, at the top of the clone.
# It needs make and Python 3.11 or later, which the variable PYTHON may name.
set -eu

if [ $# -ne 1 ] || [ "$1" != v1 ]; then
    echo "usage: $0 v1" >&2
    exit 1
fi

make -C "$(dirname "$(realpath "$0")")/../.." .venv/ready

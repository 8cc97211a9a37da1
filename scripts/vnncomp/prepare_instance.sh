#!/bin/bash
# VNN-COMP runs this before each instance, off the clock, and allows it no analysis. It only loads
# the libraries once, so that Python has compiled them and the system has cached their files.
set -eu

if [ $# -ne 4 ] || [ "$1" != v1 ]; then
    echo "usage: $0 v1 CATEGORY ONNX VNNLIB" >&2
    exit 1
fi

python=${DEEPWITNESS_PYTHON:-$(dirname "$(realpath "$0")")/../../.venv/bin/python}
unset PYTHONDONTWRITEBYTECODE
"$python" -c 'import deepwitness.cli.main, deepwitness.commands.verify'

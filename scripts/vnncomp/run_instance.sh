#!/bin/bash
# VNN-COMP runs this for each instance. The first line of RESULTS becomes sat, unsat, unknown,
# timeout or error, and a counterexample follows sat. TIMEOUT is in seconds, and includes start-up.
set -eu

if [ $# -ne 6 ] || [ "$1" != v1 ] || ! [[ $6 =~ ^[[:space:]]*[0-9]+\.?[0-9]*[[:space:]]*$ ]]; then
    echo "usage: $0 v1 CATEGORY ONNX VNNLIB RESULTS TIMEOUT" >&2
    exit 1
fi
onnx=$3 vnnlib=$4 results=$5

python=${DEEPWITNESS_PYTHON:-$(dirname "$(realpath "$0")")/../../.venv/bin/python}
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
echo timeout > "$results"

# --budget leaves out start-up and loading, so the process is ended from outside, half a second
# early. Its answer is not lost by that, since the result file appears whole and before the report.
seconds=$(LC_ALL=C awk -v limit="$6" 'BEGIN { print (limit > 0.6 ? limit - 0.5 : 0.1) }')
status=0
timeout --foreground --signal KILL "$seconds" "$python" -m deepwitness verify "$onnx" \
    --property "$vnnlib" --budget "$seconds" --device auto \
    --out "$scratch/suite" --result "$scratch/result.txt" || status=$?

if [ -f "$scratch/result.txt" ]; then
    cat "$scratch/result.txt" > "$results"
elif [ $status -ne 124 ] && [ $status -ne 137 ]; then
    echo error > "$results"
fi

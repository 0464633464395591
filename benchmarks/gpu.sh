#!/bin/sh
# Runs the test suite, and then times the arms of docs/performance.md. Run it from the repository root on a GPU machine.
#
#     benchmarks/gpu.sh OUTPUT_DIRECTORY [arguments of generation.py]
#
# TEST_TIMEOUT and TIMING_TIMEOUT, in seconds, keep it under ten minutes. The defaults are meant for an H100 and 16 cores.
# The peer needs `pip install --no-deps deepcache`.
output_directory=${1:?Usage: benchmarks/gpu.sh OUTPUT_DIRECTORY [arguments of generation.py]}
shift
mkdir -p "$output_directory"
export PYTHONPATH="$PWD${PYTHONPATH:+:$PYTHONPATH}" PYTHONUNBUFFERED=1
status=0

# This run saves the random weights and fills the compiler's cache while the tests run. Its timings are not valid.
timeout "${TEST_TIMEOUT:-240}" python benchmarks/generation.py "$@" --arms recon_peer \
    >"$output_directory/compilation.log" 2>&1 &
# An interrupt makes pytest print its failures before it exits.
timeout --signal INT --kill-after 15 "${TEST_TIMEOUT:-240}" python -m pytest -v -n auto --maxprocesses 14 \
    --dist worksteal --continue-on-collection-errors --tb short >"$output_directory/tests.log" 2>&1 || status=$?
wait
grep -E '^(FAILED|ERROR) |^=+ .* in [0-9.]+s' "$output_directory/tests.log"

timeout "${TIMING_TIMEOUT:-330}" python benchmarks/generation.py --json \
    --arms recon_stock recon_fast recon_peer recon_exact recon_turbo recon_lcm bob_stock bob_fast bob_turbo bob_lcm \
    "$@" >"$output_directory/timings.md" 2>"$output_directory/timings.log" || status=$?
cat "$output_directory/timings.md"
exit $status

#!/usr/bin/env bash
# Usage: fuzz.sh build | fuzz.sh run SECONDS [PART-OF-A-NAME]
# Each target keeps its corpus, its log and any input that it fails on in target/fuzz/NAME.
set -euo pipefail

case $1 in
build)
    mkdir -p target/fuzz
    # As cargo's wrapper, this script gives coverage to the project's own crates, and the others need no second build.
    LIBRARY=$(find /usr/lib/llvm-*/ -name "libclang_rt.fuzzer_no_main-$(uname -m).a" -print -quit) \
        RUSTC_WORKSPACE_WRAPPER=$(realpath "$0") cargo test --locked --workspace --lib --no-run --message-format json |
        sed -n 's/.*"executable":"\([^"]*\)".*/\1/p' >target/fuzz/programs
    ;;
run)
    for program in $(<target/fuzz/programs); do
        for test in $("$program" --list | sed -n "s/\(.*::fuzz_.*${3:-}.*\): test/\1/p"); do
            place=target/fuzz/${test##*::fuzz_}
            mkdir -p "$place/corpus"
            LIBFUZZER="-max_total_time=$2 -timeout=20 -max_len=2048 -len_control=0 corpus" env --chdir "$place" \
                "$program" --exact "$test" --include-ignored --no-capture &>"$place/log" || { tail -n 40 "$place/log"; exit 1; }
            result=$(grep DONE "$place/log") || { echo "libFuzzer did not run $test" >&2; exit 1; }
            echo "${test##*::}: $result"
        done
    done
    [ -n "${place:-}" ] || { echo "no fuzz target has \"${3:-}\" in its name" >&2; exit 1; }
    ;;
*)
    [[ " $* " == *" --crate-name hibernal_"* && " $* " != *" cdylib "* ]] || exec "$@"
    exec "$@" --cfg fuzzing -Cpasses=sancov-module -Clink-arg="$LIBRARY" -Clink-arg=-lstdc++ \
        -Cllvm-args=-sanitizer-coverage-{level=3,inline-8bit-counters,pc-table,trace-compares}
    ;;
esac

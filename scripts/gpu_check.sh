#!/usr/bin/env bash
# Build, test and benchmark padless on a machine with a GPU, from the packages already installed.
# It needs torch, Triton and numpy, and says what it leaves out for want of anything else.
#
#   scripts/gpu_check.sh [build] [test] [sanitize] [bench]      all four by default
set -uo pipefail
cd "$(dirname "$0")/.."

python=${PYTHON:-python3}
steps=" ${*:-build test sanitize bench} "
target=$PWD/build/gpu_check
notes=()
status=0

has() { "$python" -c "import $1" 2>/dev/null; }
skip() { notes+=("skipped: $1"); }
step() {
    local name=$1
    shift
    echo "== $name"
    if "$@"; then notes+=("passed:  $name"); else notes+=("FAILED:  $name") && status=1; fi
}

for word in $steps; do
    [[ $word =~ ^(build|test|sanitize|bench)$ ]] || { echo "no step is named $word" >&2 && exit 2; }
done
"$python" -c 'import torch, triton
print(torch.cuda.get_device_name(), "torch", torch.__version__, "Triton", triton.__version__)' ||
    { echo "$python needs Triton, and a torch that can see a GPU" >&2 && exit 2; }

# The GPU kernels are Python, so they also run from the source tree. A build adds the CPU's.
export PYTHONPATH=$PWD/src${PYTHONPATH:+:$PYTHONPATH} PADLESS_BACKEND=triton
unset TRITON_INTERPRET
if [[ $steps == *" build "* ]]; then
    if has "nanobind, scikit_build_core"; then
        rm -rf "$target"
        step build "$python" -m pip install --quiet --no-index --no-build-isolation --no-deps \
            --target "$target" .
        PYTHONPATH=$target:$PYTHONPATH
    else
        skip "the build, which needs nanobind and scikit-build-core"
    fi
fi

if [[ $steps == *" test "* ]]; then
    if has pytest; then
        options=()
        has xdist && options+=(--numprocesses 4)
        if ! has hypothesis; then
            skip "the generated tests, which need hypothesis"
            options+=($(grep -rlE '^from (hypothesis|bags)' tests | sed 's/^/--ignore=/'))
        fi
        # These time the device and fill its memory, so they have it to themselves.
        step "device tests" "$python" -m pytest --quiet -m gpu tests/gpu
        step "op tests" "$python" -m pytest --quiet -k triton -m "not gpu" "${options[@]}" \
            tests/{ops,gpu,nn,optim,compat}
    else
        skip "the tests, which need pytest"
    fi
fi

if [[ $steps == *" sanitize "* ]]; then
    sanitizer=$(command -v compute-sanitizer "${CUDA_HOME:-/usr/local/cuda}/bin/compute-sanitizer")
    if [[ -n $sanitizer ]] && has pytest; then
        # Without torch's cache each tensor is an allocation of its own, whose ends can be checked.
        step compute-sanitizer env PYTORCH_NO_CUDA_MEMORY_CACHING=1 "${sanitizer%%$'\n'*}" \
            --error-exitcode 1 --report-api-errors no "$python" -m pytest --quiet tests/gpu \
            -k "(bfloat16 and each_shape) or (bad and not graph) or fault or same_as_on_the_cpu"
    else
        skip "compute-sanitizer, which needs the CUDA toolkit and pytest"
    fi
fi

if [[ $steps == *" bench "* ]]; then
    for dtype in float32 bfloat16 float16; do
        step "benchmark in $dtype" "$python" -m padless.bench --device cuda --dtype $dtype
    done
fi

printf '%s\n' "${notes[@]}"
exit $status

#!/usr/bin/env bash
# Builds in place for this machine's GPU, then runs the GPU tests, compute-sanitizer and the
# benchmark. It needs no network and ends within 8 minutes.
#
#   tools/gpu_check.sh [--rehearse] [FOLDER]     results go to FOLDER, by default results/gpu-check
#
# WHEELS names a folder of wheels to use besides what $PYTHON has, such as parameterized or
# liger-kernel. --rehearse takes the same steps with no GPU, on the emulator and the CPU.
set -uo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
limit=470
rehearse=false
if [[ ${1:-} == --rehearse ]]; then rehearse=true && shift; fi
out=${1:-results/gpu-check}
mkdir -p "$out"
export PYTHONUNBUFFERED=1
failed=() sanitizer=() only=''

step() { # name, most seconds, command
  local name=$1 seconds=$(($2 < limit - SECONDS ? $2 : limit - SECONDS))
  shift 2
  echo "== $name (at $SECONDS s)"
  ((seconds > 0)) && timeout "$seconds" "$@" 2>&1 | tee "$out/$name.log" && return
  failed+=("$name")
  return 1
}

if [[ -n ${WHEELS:-} ]]; then
  "$python" -m pip install -q --no-index --no-deps --upgrade --target build/site "$WHEELS"/*.whl || exit
  export PYTHONPATH=$PWD/build/site${PYTHONPATH:+:$PYTHONPATH}
fi
"$python" -c 'import hypothesis, mpmath, numpy, parameterized, pytest, torch' || {
  echo "Install that package, or set WHEELS to a folder that holds its wheel." >&2
  exit 1
}

if $rehearse; then
  echo "A rehearsal: nothing here runs on a GPU."
  platform=cuda architecture=9.0 tests=(-m kernels -k 'emulated and not full')
  only='emulated and not full and '
  bench=(--device cpu --shape llama --mode inplace --tokens 1 64)
else
  read -r platform architecture < <("$python" -c '
import torch
card = torch.cuda.get_device_properties(0)
print(*(("hip", card.gcnArchName) if torch.version.hip else ("cuda", f"{card.major}.{card.minor}")))
') || {
    echo "torch finds no GPU. To try the other steps, pass --rehearse." >&2
    exit 1
  }
  tests=(-m gpu) bench=(--device cuda --quick)
  # torch's caching allocator would hide a stray access inside one of its blocks.
  sanitizer=(env PYTORCH_NO_CUDA_MEMORY_CACHING=1
    compute-sanitizer --error-exitcode 1 --kernel-name kns=4rope3gpu)
fi

export FUSED_ROPE_BACKEND=$platform TORCH_CUDA_ARCH_LIST=$architecture PYTORCH_ROCM_ARCH=$architecture
step build 150 "$python" setup.py --quiet build_ext --inplace || exit
step self-check 40 "$python" -m fused_rope
# Only these files are imported, since the others need packages that a GPU machine may lack.
kernels=(tests/test_{rope,known_faults,paddle,errors,autograd,properties,norm_rope,cache}.py)
pytest=("$python" -m pytest -q "${tests[@]}")
step tests 150 "${pytest[@]}" "${kernels[@]}" tests/test_{gpu,module,compat*}.py
if [[ $platform == cuda ]]; then
  sanitize() { # tool, tests
    step "$1" 45 ${sanitizer[@]:+"${sanitizer[@]}" --tool "$1"} "${pytest[@]}" "${kernels[@]}" -k "$only($2)"
  }
  sanitize memcheck 'over_read or neighbours or outside or bad_ or padding or float8_keys or more_tokens'
  sanitize racecheck channels_that_do_not_rotate
fi
left=$((limit - SECONDS))
step bench "$left" "$python" -m bench "${bench[@]}" --seconds $((left > 130 ? left - 100 : 30)) --out "$out"
step composition 200 "${pytest[@]}" tests/test_{fuzz,transforms,compile}.py

echo "Results are in $out, after $SECONDS s. Failed: ${failed[*]:-nothing}"
((${#failed[@]} == 0))

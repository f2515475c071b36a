#!/usr/bin/env bash
# Install padless into a new environment outside the checkout, and train a model there.
#
#   scripts/check_install.sh wheel|sdist|git
#   scripts/check_install.sh wheel VENV
#
# `git` installs the last commit; the others, the working tree. VENV is a development environment
# such as .venv. It saves minutes by lending its build tools, the objects already compiled in
# build/, and the packages that padless declares as dependencies, but nothing else.
set -euo pipefail

if [[ $# -gt 2 || ! ${1:-} =~ ^(wheel|sdist|git)$ || ($# -eq 2 && $1 != wheel) ]]; then
  echo "usage: $0 wheel|sdist|git, or $0 wheel VENV; got: $*" >&2
  exit 2
fi
kind=$1
lender=${2:+$(cd "$2" && pwd)}
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
unset PYTHONPATH PADLESS_BACKEND

if [[ $lender ]]; then
  PATH="$lender/bin:$PATH" python -m pip wheel --quiet --no-deps --no-build-isolation -w dist "$root"
  "$lender/bin/python" -m venv --without-pip env
  "$lender/bin/python" "$root/scripts/lend_dependencies.py" dist/*.whl env
  "$lender/bin/python" -m pip --python env/bin/python install --quiet --no-index dist/*.whl
else
  package="git+file://$root"
  if [[ $kind != git ]]; then
    "${PYTHON:-python3}" -m venv tools
    tools/bin/pip install --quiet build
    tools/bin/python -m build "--$kind" --outdir dist -C "build-dir=$work/build" "$root" >build.log ||
      { cat build.log; exit 1; }
    package=$(echo dist/*)
  fi
  "${PYTHON:-python3}" -m venv env
  env/bin/pip install --quiet --constraint "$root/constraints.txt" "$package"
fi

env/bin/python -I "$root/scripts/train_installed.py"

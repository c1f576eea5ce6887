#!/usr/bin/env bash
# lint.sh check | format | tidy FILE. Run it through ./dev, which installs and builds first.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

cache=${XDG_CACHE_HOME:-$HOME/.cache}/sparsekv/clang-tidy
folders=(base accessor table engine formats rpc tools python include tests bench examples)

# Runs clang-tidy on a file, unless it has passed before with the same contents, headers, settings
# and version of clang-tidy.
tidy() {
  local object passed
  # A file that only sanitizer builds compile has no object here.
  object=$(ninja -C build -t query "$PWD/$1" 2>/dev/null | grep -o '[^ ]*\.o$' || true)
  passed=$cache/$(
    {
      clang-tidy-22 --version
      cat "$1" .clang-tidy cmake/Compiler.cmake
      [[ -z $object ]] || ninja -C build -t deps "$object" | sed -n 's/^    //p' | (cd build && xargs -d '\n' cat)
    } | sha256sum | cut -c-64
  )
  [[ -e $passed ]] && return
  clang-tidy-22 -p build --quiet "$1" 2> >(grep -Ev 'warnings? generated' >&2)
  mkdir -p "$cache" && touch "$passed"
}

sources() { find "${folders[@]}" -name fixtures -prune -o \( -name '*.cc' -o -name '*.h' \) -print0; }

case $1 in
  format)
    sources | xargs -0 clang-format-19 -i
    .venv/bin/ruff check --quiet --select I --fix
    .venv/bin/ruff format --quiet
    ;;
  check)
    sources | xargs -0 clang-format-19 --dry-run --Werror
    shellcheck --external-sources dev .ci/run scripts/*.sh
    .venv/bin/ruff format --quiet --check
    .venv/bin/ruff check --quiet
    .venv/bin/mypy --no-error-summary
    sources | grep -z '\.cc$' | xargs -0 -n1 -P "$(nproc)" scripts/lint.sh tidy
    echo "Lint is clean."
    ;;
  tidy)
    tidy "$2"
    ;;
esac

#!/usr/bin/env bash
# The steps of deploy/Dockerfile's build stage.
#   image.sh packages              installs what the build needs
#   image.sh build                 leaves the command at build/bin/sparsekv
#   image.sh collect COMMAND DIR   leaves in DIR all that the runtime stage copies
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# shellcheck source=scripts/packages.sh
source "$root/scripts/packages.sh"

# Prints the Debian packages that hold the libraries which a program links directly.
packages_of() {
  readelf --dynamic "$1" | sed -n "s,.*(NEEDED).*\[\(.*\)\],*/$multiarch/\1,p" |
    xargs dpkg-query --search | cut -d: -f1 | sort -u
}

case ${1:-} in
  packages)
    need "${BUILD_PACKAGES[@]}"
    ;;
  build)
    cmake -S "$root" -B "$root/build" -G Ninja --log-level=WARNING
    CCACHE_DISABLE=1 cmake --build "$root/build" --target sparsekv --parallel "$(nproc)"
    ;;
  collect)
    install -D --strip "$2" "$3/sparsekv"
    install -m644 "$root/LICENSE" "$3/"
    packages_of "$2" >"$3/packages.txt"
    ;;
  *)
    echo "usage: image.sh packages | build | collect COMMAND DIR" >&2
    exit 2
    ;;
esac

# shellcheck shell=bash
# `bundle`, which makes a wheel self-contained. Needs packages.sh and python.sh.

# package_of LIBRARY: the Debian package that it came from.
package_of() {
  local list package
  list=$(grep -slF "/$1" /var/lib/dpkg/info/*.list "${deps:?}"/unpacked/* | head -n 1) || true
  package=$(basename "${list%.list}")
  echo "${package%:*}"
}

# copy_notice PACKAGE DIRECTORY: copies the package's copyright file there.
copy_notice() {
  local notice=/usr/share/doc/$1/copyright
  [[ -e $deps/unpacked/$1 ]] && notice=${sysroot:?}$notice
  install -Dm644 "$notice" "$2/$1"
}

# bundle WHEEL DIRECTORY: writes to DIRECTORY a copy of the wheel that also has the shared libraries
# that it links, and the licences of all the code in it.
bundle() {
  local work library name licenses
  work=$(dirname "$1")
  "${venv:?}/bin/python" -m auditwheel repair --wheel-dir "$work/repaired" "$1"
  "$venv/bin/python" -m wheel unpack --dest "$work/unpacked" "$work"/repaired/*.whl
  licenses=$(echo "$work"/unpacked/*/*.dist-info)/licenses
  for library in "$work"/unpacked/*/sparsekv.libs/*; do
    # auditwheel has put a hash into its name.
    name=$(basename "$library" | sed -E 's/-[0-9a-f]{8}\././')
    copy_notice "$(package_of "$name")" "$licenses"
  done
  for name in "${HEADER_PACKAGES[@]:?}"; do copy_notice "$name" "$licenses"; done
  cp "$venv"/lib/*/site-packages/nanobind-*.dist-info/licenses/LICENSE "$licenses/nanobind"
  # nanobind's hash map has its licence only in its header.
  sed '/\*\//q' "$venv"/lib/*/site-packages/nanobind/ext/robin_map/include/tsl/robin_map.h \
    >"$licenses/robin-map"
  # The notices refer to these.
  cp -rL /usr/share/common-licenses "$licenses"
  "$venv/bin/python" -m wheel pack --dest-dir "$2" "$work"/unpacked/*
}

# shellcheck shell=bash
# `bundle`, which makes a wheel self-contained. Needs packages.sh and python.sh.

# notice_of LIBRARY: the path of the copyright file of the Debian package that it came from.
notice_of() {
  local list package
  list=$(grep -slF "/$1" /var/lib/dpkg/info/*.list "${deps:?}"/unpacked/* | head -n 1) || true
  package=$(basename "${list%.list}")
  package=${package%:*}
  [[ $list == "$deps"/* ]] && printf %s "${sysroot:?}"
  echo "/usr/share/doc/$package/copyright"
}

# bundle WHEEL DIRECTORY: replaces it with one in DIRECTORY that carries the libraries that it
# links, and their licences.
bundle() {
  local work library name notice licenses
  work=$(dirname "$1")
  "${venv:?}/bin/python" -m auditwheel repair --wheel-dir "$work/repaired" "$1"
  "$venv/bin/python" -m wheel unpack --dest "$work/unpacked" "$work"/repaired/*.whl
  licenses=$(echo "$work"/unpacked/*/*.dist-info)/licenses
  for library in "$work"/unpacked/*/sparsekv.libs/*; do
    # auditwheel has put a hash into its name.
    name=$(basename "$library" | sed -E 's/-[0-9a-f]{8}\././')
    notice=$(notice_of "$name")
    install -Dm644 "$notice" "$licenses/$(basename "$(dirname "$notice")")"
  done
  # The notices refer to these.
  cp -rL /usr/share/common-licenses "$licenses"
  "$venv/bin/python" -m wheel pack --dest-dir "$2" "$work"/unpacked/*
}

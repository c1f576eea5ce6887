# shellcheck shell=bash
# `need_conda`, for the programs that Debian 12 lacks. Needs $root.

# shellcheck disable=SC2034  # ./dev reads it.
SEAWEEDFS='seaweedfs>=4.18' # Earlier versions do not check conditional writes under a lock.

# need_conda NAME PACKAGE...: installs them from conda-forge into .peers/NAME, and adds its programs
# to the end of PATH.
need_conda() {
  local prefix=${root:?}/.peers/$1
  shift
  if [[ $(cat "$prefix/has" 2>/dev/null) != "$*" ]]; then
    if ! command -v micromamba >/dev/null; then
      echo "This needs $* from conda-forge. Install micromamba, and run it again." >&2
      return 1
    fi
    echo "Installing $* from conda-forge" >&2
    micromamba create --quiet --yes --prefix "$prefix" --override-channels -c conda-forge "$@" >&2
    echo "$*" >"$prefix/has"
  fi
  PATH=$PATH:$prefix/bin
}

# conda-forge's Prometheus lacks promtool. Installing Debian's package would start a service, so
# only that program is taken from it.
need_promtool() {
  local prefix=$root/.peers/promtool
  if [[ ! -x $prefix/usr/bin/promtool ]]; then
    mkdir -p "$prefix"
    (cd "$prefix" && apt-get download -qq prometheus)
    dpkg-deb --fsys-tarfile "$prefix"/prometheus_*.deb | tar -x -C "$prefix" ./usr/bin/promtool
    rm "$prefix"/prometheus_*.deb
  fi
  PATH=$PATH:$prefix/usr/bin
}

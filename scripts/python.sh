# shellcheck shell=bash
# `need_python`, which makes .venv from Debian's Python and installs pyproject.toml's dependency
# groups into it. Needs $root, and packages.sh.

venv=${root:?}/.venv

pip_install() { "$venv/bin/python" -m pip install --quiet --no-compile "$@" >&2; }

make_venv() {
  local prefix python=python3 wheel wheels=()
  for prefix in "" "${sysroot:?}"; do
    if [[ -x $prefix/usr/bin/python3 ]]; then python=$prefix/usr/bin/python3; fi
    for wheel in "$prefix"/usr/share/python-wheels/pip-*.whl; do
      if [[ -e $wheel ]]; then wheels=("$wheel"); fi
    done
  done
  if ((${#wheels[@]} == 0)); then
    "$python" -m venv --clear "$venv"
  else
    # Debian's ensurepip looks only under /usr, which a user who is not root cannot fill.
    "$python" -m venv --clear --without-pip "$venv"
    "$venv/bin/python" "${wheels[0]}/pip" install --quiet "${wheels[0]}" >&2
  fi
  pip_install 'pip>=25.1'
  # Point the environment at the checkout's package and command, so that nothing is built twice.
  echo "$root/python" >"$("$venv/bin/python" -c 'import site; print(site.getsitepackages()[0])')/sparsekv.pth"
  ln -sfnr "$root/build/bin/sparsekv" "$venv/bin/sparsekv"
  echo "$root" >"$venv/made-for"
}

# Prints the folder of Python.h, which sysconfig gets wrong if it was unpacked into .deps/.
python_headers() {
  local headers
  headers=$("$venv/bin/python" -c 'import sysconfig; print(sysconfig.get_path("include"))')
  [[ -e $headers/Python.h ]] && echo "$headers" || echo "$sysroot$headers"
}

# need_python GROUP...: a group named *-no-deps is installed without its dependencies.
need_python() {
  need "${PYTHON_PACKAGES[@]}"
  [[ $(cat "$venv/made-for" 2>/dev/null) == "$root" && -x $venv/bin/python ]] || make_venv
  local group options wanted
  wanted=$(sed -n '/^\[dependency-groups\]/,/^$/p' "$root/pyproject.toml")
  for group; do
    [[ $(cat "$venv/has-$group" 2>/dev/null) == "$wanted" ]] && continue
    echo "Installing the Python packages for $group" >&2
    options=(--group "$root/pyproject.toml:$group")
    if [[ $group == *-no-deps ]]; then options+=(--no-deps); fi
    pip_install "${options[@]}"
    echo "$wanted" >"$venv/has-$group"
  done
}

# need_peer GROUP...: installs a system that needs its own environment, into .peers/FIRST_GROUP.
need_peer() {
  local venv=$root/.peers/$1
  need_python "$@"
}

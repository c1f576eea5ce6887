# shellcheck shell=bash
# The Debian packages that ./dev uses, and `need`, which installs the missing ones. Without root
# or sudo it unpacks them into .deps/ and points the build there. Needs $root.

# shellcheck disable=SC2034  # ./dev reads them.
{
  BUILD_PACKAGES=(
    g++ cmake ninja-build ccache pkgconf
    libabsl-dev libcli11-dev libfast-float-dev libfmt-dev libhwy-dev libjemalloc-dev libspdlog-dev
    libxxhash-dev libzip-dev nlohmann-json3-dev
    libgrpc++-dev libprotobuf-dev protobuf-compiler protobuf-compiler-grpc libssl-dev
    libcurl4-openssl-dev libpugixml-dev prometheus-cpp-dev
    # RocksDB's CMake package asks for the others on this line.
    librocksdb-dev libbz2-dev libgflags-dev liblz4-dev libsnappy-dev libzstd-dev zlib1g-dev
  )
  PYTHON_PACKAGES=(python3 python3-dev python3-pip-whl)
  TEST_PACKAGES=(etcd-server iproute2 libgtest-dev libgmock-dev openssl)
  # redis-tools has the server's binary, without the service that redis-server would start.
  BENCH_PACKAGES=(etcd-server fio libcuckoo-dev libhiredis-dev redis-tools)
  # clang-tidy 22 skips system headers, which halves its time. It is in bookworm-security.
  LINT_PACKAGES=(clang-format-19 clang-tidy-22 shellcheck)
  FUZZ_PACKAGES=(clang-19 libclang-rt-19-dev)
  WHEEL_PACKAGES=(patchelf)
  # The build's header-only libraries. The wheel contains their code, so it needs their licences.
  HEADER_PACKAGES=(libcli11-dev libfast-float-dev nlohmann-json3-dev)
}

deps=${root:?}/.deps
sysroot=$deps/root
multiarch=$(uname -m)-linux-gnu

installed() {
  [[ -e $deps/unpacked/$1 || $(dpkg-query -W -f '${db:Status-Status}' "$1" 2>/dev/null) == installed ]]
}

# apt_install [sudo] -- PACKAGE...
apt_install() {
  local as_root=(env DEBIAN_FRONTEND=noninteractive)
  [[ $1 == sudo ]] && as_root=(sudo "${as_root[@]}") && shift
  # Go on even if one of the user's apt sources cannot be reached.
  "${as_root[@]}" apt-get update -qq || true
  "${as_root[@]}" apt-get install -qq --no-install-recommends -o DPkg::Lock::Timeout=300 "$@"
}

unpack() {
  if [[ $root == *[^[:alnum:]/._-]* ]]; then
    echo "Without root, the checkout's path may have only letters, digits and / . _ -" >&2
    return 1
  fi
  local apt=(apt-get -qq -o Debug::NoLocking=1 -o "Dir::State::Lists=$deps/lists" -o "Dir::Cache=$deps/cache")
  mkdir -p "$deps"/{lists/partial,cache/archives/partial,unpacked} "$sysroot/usr/lib"
  ln -sfn usr/lib "$sysroot/lib"
  "${apt[@]}" update || true
  "${apt[@]}" install --download-only --no-install-recommends "$@"

  local file package link target directory
  for file in "$deps"/cache/archives/*.deb; do
    package=$(dpkg-deb --field "$file" Package)
    [[ -e $deps/unpacked/$package ]] && continue
    # The C library must stay the one that the system's loader came with.
    if [[ $package != libc6 ]]; then
      dpkg-deb --fsys-tarfile "$file" | tar -xv --keep-directory-symlink -C "$sysroot"
    fi >"$deps/files"
    mv "$deps/files" "$deps/unpacked/$package"
  done
  while IFS= read -r -d '' link; do
    target=$sysroot$(readlink "$link")
    if [[ -e $target && ! $target -ef $link && ! -L $target ]]; then ln -sfn "$target" "$link"; fi
  done < <(find "$sysroot" -lname '/*' ! -lname "$sysroot/*" -print0)
  # Some CMake packages name their files by absolute paths.
  find "$sysroot/usr/lib/$multiarch/cmake" -type f -name '*.cmake' \
    -exec sed -i -E "s,\"/usr/(lib|include|bin),\"$sysroot/usr/\\1,g" {} +
  # Links to what the system already has make the directory a whole sysroot.
  for directory in /usr/include /usr/lib/gcc "/usr/lib/$multiarch" /usr/lib64 /usr/lib/llvm-{19,22}; do
    if [[ -d $directory ]]; then cp -Rsn "$directory" "$sysroot${directory%/*}" 2>/dev/null || true; fi
  done
  ln -sfn usr/lib64 "$sysroot/lib64"
}

use_unpacked() {
  local libraries=$sysroot/usr/lib/$multiarch
  export PATH=$sysroot/usr/bin:$sysroot/bin:$PATH LD_LIBRARY_PATH=$libraries:$sysroot/usr/lib
  export CC=gcc CXX=g++ CFLAGS=--sysroot=$sysroot CXXFLAGS=--sysroot=$sysroot
  # RPATH, unlike the newer RUNPATH, is also searched for the libraries' own dependencies.
  export LDFLAGS=-Wl,--disable-new-dtags,-rpath,$libraries
  export CMAKE_PREFIX_PATH=$sysroot/usr PKG_CONFIG_SYSROOT_DIR=$sysroot
  export PKG_CONFIG_PATH=$libraries/pkgconfig:$sysroot/usr/share/pkgconfig
}

need() {
  if ! command -v dpkg-query >/dev/null; then
    echo "This is not Debian, so install the equivalents of these yourself: $*" >&2
    return
  fi
  local package missing=()
  for package; do installed "$package" || missing+=("$package"); done
  if ((${#missing[@]} > 0)); then
    echo "Installing ${missing[*]}" >&2
    if ((EUID == 0)); then
      apt_install -- "${missing[@]}"
    elif [[ ! -d $deps ]] && command -v sudo >/dev/null && { sudo -n true 2>/dev/null || { [[ -t 0 ]] && sudo -v; }; }; then
      apt_install sudo -- "${missing[@]}"
    else
      unpack "${missing[@]}"
    fi >&2
  fi
  if [[ -d $sysroot ]]; then use_unpacked; fi
}

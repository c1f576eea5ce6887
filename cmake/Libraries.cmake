# Finds what the installed libraries link, both for this build and for find_package(sparsekv).
# Whatever is missing goes into sparsekv_missing, as lines for the user.
set(sparsekv_missing "")

macro(sparsekv_note_missing name debian conda)
  if(NOT ${name}_FOUND)
    string(APPEND sparsekv_missing
           "\n  ${name}: apt install ${debian}; or from conda-forge, ${conda}")
  endif()
endmacro()

macro(sparsekv_find name debian conda)
  find_package(${name} QUIET)
  sparsekv_note_missing(${name} "${debian}" "${conda}")
endmacro()

# For libraries that have no CMake package. It defines PkgConfig::sparsekv_NAME.
macro(sparsekv_find_module name debian conda)
  if(PKG_CONFIG_FOUND)
    pkg_check_modules(sparsekv_${name} QUIET IMPORTED_TARGET ${name})
  endif()
  set(${name}_FOUND ${sparsekv_${name}_FOUND})
  sparsekv_note_missing(${name} "${debian}" "${conda}")
endmacro()

sparsekv_find(Threads libc6-dev cxx-compiler)
sparsekv_find(PkgConfig pkgconf pkg-config)
sparsekv_find(absl libabsl-dev libabseil)
sparsekv_find(fmt libfmt-dev fmt)
sparsekv_find(hwy libhwy-dev libhwy)
sparsekv_find(ZLIB zlib1g-dev zlib)
sparsekv_find(OpenSSL libssl-dev openssl)
# Earlier versions sign S3's requests wrongly.
find_package(CURL 7.88 QUIET)
sparsekv_note_missing(CURL "libcurl4-openssl-dev, 7.88 or later" libcurl)
sparsekv_find(pugixml libpugixml-dev pugixml)
sparsekv_find(RocksDB
  "librocksdb-dev libbz2-dev libgflags-dev liblz4-dev libsnappy-dev libzstd-dev" rocksdb)
# CMake's own module, which Debian relies on, does not know that newer protobuf needs Abseil.
find_package(Protobuf CONFIG QUIET)
if(NOT Protobuf_FOUND)
  sparsekv_find(Protobuf "libprotobuf-dev protobuf-compiler" libprotobuf)
endif()
sparsekv_find(gRPC "libgrpc++-dev protobuf-compiler-grpc" libgrpc)
sparsekv_find(prometheus-cpp prometheus-cpp-dev prometheus-cpp)
sparsekv_find_module(libxxhash libxxhash-dev xxhash)

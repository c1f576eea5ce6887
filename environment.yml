# The compiler and libraries from conda-forge, for any Linux and without root.
# docs/getting-started.md has the commands.
name: sparsekv
channels: [conda-forge, nodefaults]
dependencies:
  - c-compiler
  - cxx-compiler
  - cmake
  - ninja
  - ccache
  - pkg-config
  - cli11
  - fast_float
  - fmt
  - jemalloc
  - libabseil
  - libcurl
  - libgrpc
  - libhwy
  - libprotobuf
  - libzip
  - nlohmann_json
  - openssl
  - prometheus-cpp
  - pugixml
  - rocksdb
  - spdlog
  - xxhash
  - zlib
  # For the tests.
  - gmock
  - gtest

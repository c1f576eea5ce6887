add_library(sparsekv_peers STATIC peers/maps.cc peers/rocksdb.cc)
target_include_directories(sparsekv_peers PRIVATE ${PROJECT_SOURCE_DIR})
target_compile_options(sparsekv_peers PRIVATE -O3 -march=native -ffp-contract=fast -fopenmp-simd)
target_link_libraries(sparsekv_peers PRIVATE
  absl::flat_hash_map libcuckoo::libcuckoo RocksDB::rocksdb-shared)

file(GLOB sources CONFIGURE_DEPENDS *.cc)
add_executable(sparsekv_bench ${sources})
target_link_libraries(sparsekv_bench PRIVATE
  ${runtime} sparsekv::tools sparsekv_peers sparsekv_process sparsekv_proto nlohmann_json::nlohmann_json
  PkgConfig::sparsekv_hiredis)

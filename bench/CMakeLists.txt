find_package(benchmark REQUIRED)
pkg_check_modules(hiredis REQUIRED IMPORTED_TARGET hiredis)

file(GLOB sources CONFIGURE_DEPENDS *.cc)
add_executable(sparsekv_bench ${sources})
target_link_libraries(sparsekv_bench PRIVATE
  ${runtime} sparsekv::rpc sparsekv_process benchmark::benchmark absl::flat_hash_map
  PkgConfig::hiredis)

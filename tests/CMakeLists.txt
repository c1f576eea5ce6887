include(GoogleTest)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc)
list(FILTER sources EXCLUDE REGEX "/(support/process|tsan/.*|fuzz/main|fixtures/.*)\\.cc$")
add_executable(sparsekv_tests ${sources})
target_link_libraries(sparsekv_tests PRIVATE
  ${runtime} sparsekv::tools sparsekv_process sparsekv_proto GTest::gmock_main hwy::hwy
  nlohmann_json::nlohmann_json PkgConfig::sparsekv_libzip RocksDB::rocksdb-shared)
target_compile_definitions(sparsekv_tests PRIVATE SPARSEKV_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
set_source_files_properties(rpc/server/recovery_test.cc PROPERTIES
  COMPILE_DEFINITIONS SPARSEKV_COMMAND="$<TARGET_FILE:sparsekv>")
# Optimizing the tests costs more time than it saves.
target_compile_options(sparsekv_tests PRIVATE -O0)
set_source_files_properties(rpc/replica/simulator.cc PROPERTIES COMPILE_OPTIONS -O2)
gtest_discover_tests(sparsekv_tests DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES)

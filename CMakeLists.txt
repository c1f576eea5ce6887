cmake_minimum_required(VERSION 3.25)
project(sparsekv VERSION 0.2.0 LANGUAGES C CXX)

option(SPARSEKV_TESTS "Build the tests" OFF)
option(SPARSEKV_PYTHON "Build the Python module" OFF)
option(SPARSEKV_BENCHMARKS "Build the benchmarks" OFF)
set(SPARSEKV_SANITIZE "" CACHE STRING "Sanitizers to build with: address,undefined or thread")
option(SPARSEKV_COVERAGE "Count the lines of the store that run" OFF)

include(GNUInstallDirs)
include(cmake/Compiler.cmake)
include(cmake/Dependencies.cmake)

# One static library for each folder, which holds every .cc file in it and its subfolders.
function(sparsekv_library folder)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${folder}/*.cc)
  list(FILTER sources EXCLUDE REGEX "/main\\.cc$")
  add_library(sparsekv_${folder} STATIC ${sources})
  add_library(sparsekv::${folder} ALIAS sparsekv_${folder})
  target_link_libraries(sparsekv_${folder} ${ARGN})
  if(SPARSEKV_COVERAGE AND folder MATCHES "accessor|table|engine|rpc")
    target_compile_options(sparsekv_${folder} PRIVATE --coverage -fprofile-update=atomic)
    target_link_options(sparsekv_${folder} INTERFACE --coverage)
  endif()
endfunction()

# It has only headers, so users of the installed libraries do not need it.
set(json $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)

sparsekv_library(base
  PUBLIC absl::status absl::statusor absl::cleanup fmt::fmt Threads::Threads
  PRIVATE absl::strings absl::time CURL::libcurl OpenSSL::Crypto pugixml::pugixml
          RocksDB::rocksdb-shared PkgConfig::sparsekv_libxxhash)
target_include_directories(sparsekv_base PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}> $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_compile_features(sparsekv_base PUBLIC cxx_std_20)
if(SPARSEKV_HAVE_XXH_DISPATCH)
  target_compile_definitions(sparsekv_base PRIVATE SPARSEKV_HAVE_XXH_DISPATCH)
endif()

sparsekv_library(accessor PUBLIC sparsekv::base PRIVATE hwy::hwy ${json})
sparsekv_library(table PUBLIC sparsekv::base PRIVATE RocksDB::rocksdb-shared)
sparsekv_library(engine
  PUBLIC sparsekv::accessor sparsekv::table absl::flat_hash_map
  PRIVATE ${json})

sparsekv_library(formats
  PUBLIC sparsekv::engine
  PRIVATE absl::strings FastFloat::fast_float ${json} ZLIB::ZLIB PkgConfig::sparsekv_libzip)

set(generated ${PROJECT_BINARY_DIR}/generated)
add_library(sparsekv_proto STATIC)
foreach(name sparsekv/v1/sparsekv sparsekv/etcd)
  add_custom_command(
    OUTPUT ${generated}/${name}.pb.cc ${generated}/${name}.pb.h
    COMMAND protobuf::protoc -I ${PROJECT_SOURCE_DIR}/rpc/wire --cpp_out ${generated} ${name}.proto
    DEPENDS rpc/wire/${name}.proto)
  target_sources(sparsekv_proto PRIVATE ${generated}/${name}.pb.cc)
endforeach()
target_include_directories(sparsekv_proto SYSTEM PUBLIC $<BUILD_INTERFACE:${generated}>)
target_link_libraries(sparsekv_proto PUBLIC protobuf::libprotobuf gRPC::grpc++)
sparsekv_library(rpc
  PUBLIC sparsekv::engine
  PRIVATE sparsekv_proto absl::strings absl::synchronization gRPC::grpc++_reflection ${json}
          OpenSSL::Crypto prometheus-cpp::pull)

sparsekv_library(tools
  PUBLIC sparsekv::formats sparsekv::rpc
  PRIVATE CLI11::CLI11 ${json} spdlog::spdlog)
target_compile_definitions(sparsekv_tools PRIVATE SPARSEKV_VERSION="${PROJECT_VERSION}")

set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
# Executables only: jemalloc cannot be loaded into a running Python, and sanitizers bring their own.
if(NOT SPARSEKV_SANITIZE)
  set(runtime PkgConfig::sparsekv_jemalloc)
elseif(SPARSEKV_SANITIZE STREQUAL "thread")
  add_library(sparsekv_tsan OBJECT
    tests/tsan/absl_mutex.cc tests/tsan/grpc_queues.cc tests/tsan/grpc_slices.cc)
  target_link_libraries(sparsekv_tsan PRIVATE sparsekv::base gRPC::grpc++)
  set(runtime sparsekv_tsan)
endif()
add_executable(sparsekv tools/main.cc)
target_link_libraries(sparsekv PRIVATE ${runtime} sparsekv::tools)
include(cmake/Install.cmake)

if(SPARSEKV_PYTHON)
  add_subdirectory(python)
endif()
if(SPARSEKV_TESTS OR SPARSEKV_BENCHMARKS)
  add_library(sparsekv_process STATIC tests/support/process.cc)
  target_link_libraries(sparsekv_process PUBLIC sparsekv::base)
  target_compile_definitions(sparsekv_process PRIVATE SPARSEKV_COMMAND="$<TARGET_FILE:sparsekv>")
  add_dependencies(sparsekv_process sparsekv)
endif()
if(SPARSEKV_TESTS)
  enable_testing()
  add_subdirectory(tests)
  # So that warnings and lint reach it. A test builds it as users do.
  add_library(sparsekv_example OBJECT examples/cpp/fit.cc)
  target_link_libraries(sparsekv_example PRIVATE sparsekv::rpc)
endif()
if(SPARSEKV_SANITIZE MATCHES "fuzzer")
  add_executable(sparsekv_fuzz tests/fuzz/main.cc tests/fuzz/targets.cc)
  target_link_libraries(sparsekv_fuzz PRIVATE sparsekv::formats ${json} PkgConfig::sparsekv_libzip)
  target_link_options(sparsekv_fuzz PRIVATE -fsanitize=fuzzer)
endif()
if(SPARSEKV_BENCHMARKS)
  add_subdirectory(bench)
endif()

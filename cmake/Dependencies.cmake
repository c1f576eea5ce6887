# Finds all that this build needs, and names all that is missing at once.
include(${CMAKE_CURRENT_LIST_DIR}/Libraries.cmake)

sparsekv_find(CLI11 libcli11-dev cli11)
sparsekv_find(FastFloat libfast-float-dev fast_float)
sparsekv_find(nlohmann_json nlohmann-json3-dev nlohmann_json)
sparsekv_find(spdlog libspdlog-dev spdlog)
sparsekv_find_module(jemalloc libjemalloc-dev jemalloc)
sparsekv_find_module(libzip libzip-dev libzip)
if(SPARSEKV_TESTS)
  sparsekv_find(GTest "libgtest-dev libgmock-dev" "gtest gmock")
endif()
if(SPARSEKV_BENCHMARKS)
  sparsekv_find(libcuckoo libcuckoo-dev "there is none")
  sparsekv_find_module(hiredis libhiredis-dev libhiredis)
endif()
if(sparsekv_missing)
  message(FATAL_ERROR "sparsekv needs libraries that are not installed:${sparsekv_missing}\n"
          "On Debian, ./dev build installs them, also without root. Elsewhere, "
          "environment.yml has them all.")
endif()

include(CheckLibraryExists)
check_library_exists("${sparsekv_libxxhash_LINK_LIBRARIES}" XXH3_64bits_update_dispatch ""
                     SPARSEKV_HAVE_XXH_DISPATCH)

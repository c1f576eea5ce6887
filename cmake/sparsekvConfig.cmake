# find_package(sparsekv) gives the targets sparsekv::engine and sparsekv::rpc.
include(${CMAKE_CURRENT_LIST_DIR}/Libraries.cmake)
if(sparsekv_missing)
  set(sparsekv_FOUND FALSE)
  set(sparsekv_NOT_FOUND_MESSAGE "It links libraries that are not installed:${sparsekv_missing}")
  return()
endif()
include(${CMAKE_CURRENT_LIST_DIR}/sparsekvTargets.cmake)

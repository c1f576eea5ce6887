# What cmake --install leaves: the command, the public headers, and the CMake package.
include(CMakePackageConfigHelpers)

set_target_properties(sparsekv_engine PROPERTIES EXPORT_NAME engine)
set_target_properties(sparsekv_rpc PROPERTIES EXPORT_NAME rpc)
# Those two link the rest.
foreach(name base accessor table proto)
  set_target_properties(sparsekv_${name} PROPERTIES EXPORT_NAME _${name})
endforeach()
install(TARGETS sparsekv_base sparsekv_accessor sparsekv_table sparsekv_engine sparsekv_proto
                sparsekv_rpc
        EXPORT sparsekv INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(TARGETS sparsekv)
install(DIRECTORY include/sparsekv TYPE INCLUDE)
install(FILES rpc/wire/sparsekv/v1/sparsekv.proto DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/sparsekv/v1)

set(package ${CMAKE_INSTALL_LIBDIR}/cmake/sparsekv)
install(EXPORT sparsekv NAMESPACE sparsekv:: FILE sparsekvTargets.cmake DESTINATION ${package})
write_basic_package_version_file(sparsekvConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES cmake/Libraries.cmake cmake/sparsekvConfig.cmake
              ${PROJECT_BINARY_DIR}/sparsekvConfigVersion.cmake
        DESTINATION ${package})

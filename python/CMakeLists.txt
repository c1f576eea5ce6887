find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module
             OPTIONAL_COMPONENTS ${SKBUILD_SABI_COMPONENT})
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE
                COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cc)
# STABLE_ABI counts only in a wheel for Python 3.12 or later.
nanobind_add_module(_native STABLE_ABI NB_DOMAIN sparsekv NB_SUPPRESS_WARNINGS PROTECT_STACK ${sources})
target_link_libraries(_native PRIVATE sparsekv::tools)
target_compile_definitions(_native PRIVATE SPARSEKV_VERSION="${PROJECT_VERSION}")
# Other extensions carry their own protobuf and Abseil, so we hide our symbols from them.
target_link_options(_native PRIVATE -Wl,--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)

# Only the wheel's build asks for this component.
set(in_wheel COMPONENT python EXCLUDE_FROM_ALL)
install(TARGETS _native LIBRARY DESTINATION sparsekv ${in_wheel})
install(TARGETS sparsekv RUNTIME DESTINATION sparsekv/_bin ${in_wheel})
install(FILES ${PROJECT_SOURCE_DIR}/rpc/wire/sparsekv/v1/sparsekv.proto DESTINATION sparsekv/v1
        ${in_wheel})

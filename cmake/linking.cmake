# The settings that differ between Apple's linker and those of Linux.
#
# CMAKE_INSTALL_RPATH    An installed library finds the others in its own folder.
# backend_link_options   A back end must define every kernel, and exports only its table of them.
#                        Builds for different instruction sets hold inline functions of the same
#                        names, and these must never stand in for each other.
# direct_calls_*         A scalar op makes dozens of calls within the library, which should not go
#                        through the dynamic linker's table. Apple's linker sees to that by default.
if(APPLE)
  set(CMAKE_INSTALL_RPATH @loader_path)
  set(backend_link_options LINKER:-exported_symbol,_pullback_backend)
  set(direct_calls_compile_options "")
  set(direct_calls_link_options "")
else()
  set(CMAKE_INSTALL_RPATH $ORIGIN)
  set(backend_link_options LINKER:--version-script=${PROJECT_SOURCE_DIR}/backends/exports.map)
  if(NOT PULLBACK_SANITIZE)  # a sanitizer's own symbols may come from the program
    list(APPEND backend_link_options LINKER:--no-undefined)
  endif()
  set(direct_calls_compile_options -fno-semantic-interposition)
  set(direct_calls_link_options LINKER:-Bsymbolic-functions)
endif()

# Where NVIDIA's pip packages for CUDA 13 and 12 put cuBLAS, seen from a wheel's own folder.
set(pip_cublas_folders $ORIGIN/../nvidia/cu13/lib $ORIGIN/../nvidia/cublas/lib)

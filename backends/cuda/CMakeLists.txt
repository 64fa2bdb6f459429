if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  # sm_86 and sm_89 have twice the float32 rate of sm_80, but only in code for sm_86 or later.
  # Newer GPUs compile the PTX of 90.
  set(CMAKE_CUDA_ARCHITECTURES 75-real 80-real 86-real 90 CACHE STRING "GPUs to build for")
endif()
enable_language(CUDA)
if(CMAKE_VERSION VERSION_LESS 3.25.2)  # Debian 12's, which does not know that nvcc has C++20
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
endif()
find_package(CUDAToolkit 12 REQUIRED)

file(GLOB_RECURSE cuda_sources CONFIGURE_DEPENDS *.cu *.cpp)
pullback_add_backend(pullback_cuda ${cuda_sources})
# cuBLAS is not linked, but loaded by the first product, from these folders among the usual ones.
set_target_properties(pullback_cuda PROPERTIES
  CUDA_STANDARD 20
  BUILD_RPATH "${CUDAToolkit_LIBRARY_DIR}"
  INSTALL_RPATH "${CMAKE_INSTALL_RPATH};${pip_cublas_folders};${CUDAToolkit_LIBRARY_DIR}")
target_link_libraries(pullback_cuda PRIVATE CUDA::cudart_static ${CMAKE_DL_LIBS})
target_compile_definitions(pullback_cuda PRIVATE PULLBACK_DRIVER_FILE="libcuda.so.1"
  PULLBACK_CUBLAS_FILE="libcublas.so.${CUDAToolkit_VERSION_MAJOR}")
# Kernels fuse a multiply and an add only where they say so. Otherwise the compiler could move a
# sampling point across a pixel's edge, or break a tie in knn, where no test without a GPU sees it.
target_compile_options(pullback_cuda PRIVATE
  "$<$<COMPILE_LANGUAGE:CUDA>:--fmad=false;--Werror=cross-execution-space-call>")

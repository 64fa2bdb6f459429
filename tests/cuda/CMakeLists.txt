# Tests that need a "cuda" device, real or emulated. `./dev test cuda` runs them.
function(pullback_add_cuda_tests name)
  add_executable(${name} ${ARGN} ../cpp/support.cpp)
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR})
  target_link_libraries(${name} PRIVATE pullback GTest::gtest_main)
  target_compile_options(${name} PRIVATE -O0)
endfunction()

pullback_add_cuda_tests(pullback_cuda_tests device_test.cpp parity_test.cpp scatter_test.cpp)
if(TARGET spatial_transformer)
  target_sources(pullback_cuda_tests PRIVATE demo_test.cpp)
  target_compile_definitions(pullback_cuda_tests PRIVATE DEMO="$<TARGET_FILE:spatial_transformer>")
  add_dependencies(pullback_cuda_tests spatial_transformer)
endif()

if(PULLBACK_EMULATE_CUDA)
  find_package(Boost REQUIRED COMPONENTS context)
  add_library(emulated_machine SHARED
    emulation/memory.cpp emulation/runtime.cpp emulation/streams.cpp emulation/threads.cpp)
  target_include_directories(emulated_machine PUBLIC emulation ${PROJECT_SOURCE_DIR})
  target_link_libraries(emulated_machine PRIVATE pullback Boost::context)
  # As on the device: nothing is fused unasked, and a misaligned access is fatal.
  target_compile_options(emulated_machine INTERFACE -Wno-unknown-pragmas -ffp-contract=off
    -fno-strict-aliasing -fsanitize=alignment -fsanitize-undefined-trap-on-error)

  # It lies where pip would put NVIDIA's, so that the back end must look for it there.
  add_library(emulated_cublas SHARED emulation/cublas.cpp)
  target_link_libraries(emulated_cublas PRIVATE emulated_machine)
  set_target_properties(emulated_cublas PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/nvidia/cu13/lib)

  file(GLOB_RECURSE kernel_sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/backends/cuda/*.c[up]*)
  list(FILTER kernel_sources EXCLUDE REGEX "\\.cuh$")
  set_source_files_properties(${kernel_sources} PROPERTIES LANGUAGE CXX)
  pullback_add_backend(pullback_cuda_emulation ${kernel_sources})
  target_link_libraries(pullback_cuda_emulation PRIVATE emulated_machine ${CMAKE_DL_LIBS})
  target_compile_options(pullback_cuda_emulation PRIVATE -O1)
  target_compile_definitions(pullback_cuda_emulation PRIVATE
    PULLBACK_DRIVER_FILE="libemulated_machine.so" PULLBACK_CUBLAS_FILE="libemulated_cublas.so")
  set_target_properties(pullback_cuda_emulation PROPERTIES BUILD_RPATH "${pip_cublas_folders}")
  add_dependencies(pullback_cuda_emulation emulated_cublas)

  pullback_add_cuda_tests(pullback_emulation_tests
    strictness_test.cpp calls_test.cpp streams_test.cpp)
  target_link_libraries(pullback_emulation_tests PRIVATE emulated_machine emulated_cublas)
endif()

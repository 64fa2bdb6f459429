find_package(GTest REQUIRED)

file(GLOB catalogue_sources CONFIGURE_DEPENDS catalogue/*.cpp)
add_library(pullback_catalogue OBJECT ${catalogue_sources})
target_include_directories(pullback_catalogue PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(pullback_catalogue PUBLIC pullback)
# References are loops over large arrays, and so the only test code that is worth optimising.
target_compile_options(pullback_catalogue PRIVATE -O1)

file(GLOB_RECURSE test_sources CONFIGURE_DEPENDS cpp/*.cpp)
add_executable(pullback_tests ${test_sources})
target_link_libraries(pullback_tests PRIVATE pullback_catalogue GTest::gtest_main Threads::Threads)
target_compile_options(pullback_tests PRIVATE -O0)
# clang-tidy cannot read g++'s: give it a tree configured with CMAKE_DISABLE_PRECOMPILE_HEADERS.
target_precompile_headers(pullback_tests PRIVATE
  <gtest/gtest.h> <algorithm> <cmath> <filesystem> <fstream> <functional> <map> <mutex> <numeric>
  <optional> <random> <span> <thread>)
if(CMAKE_CXX_COMPILER_LAUNCHER MATCHES ccache)  # which otherwise skips a precompiled header's users
  set_target_properties(pullback_tests PROPERTIES CXX_COMPILER_LAUNCHER
    "env;CCACHE_SLOPPINESS=pch_defines,time_macros;${CMAKE_CXX_COMPILER_LAUNCHER}")
endif()

add_test(NAME pullback_tests COMMAND pullback_tests --gtest_brief=1)

# These replace the allocator and some system calls, and so are a program of their own.
file(GLOB system_sources CONFIGURE_DEPENDS system/*.cpp)
add_executable(pullback_system_tests ${system_sources} cpp/support.cpp)
target_include_directories(pullback_system_tests PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(pullback_system_tests PRIVATE pullback GTest::gtest_main ${CMAKE_DL_LIBS})
target_compile_options(pullback_system_tests PRIVATE -O0)
if(NLOHMANN_JSON_INCLUDE)
  add_test(NAME pullback_system_tests COMMAND pullback_system_tests --gtest_brief=1)
endif()

# pullback_tests runs the best build that the processor runs. These test the kernels of the others.
foreach(set baseline avx2)
  if(TARGET pullback_cpu_${set})
    add_test(NAME kernels_${set} COMMAND pullback_tests --gtest_brief=1
      --gtest_filter=Catalogue.*:Required*:*Faults.*:LongSums.*:LargeSizes.*:-*ThirdOrder*)
    set_tests_properties(kernels_${set} PROPERTIES ENVIRONMENT PULLBACK_CPU=${set}
      SKIP_REGULAR_EXPRESSION "this processor runs only")
  endif()
endforeach()

add_subdirectory(programs)
if(PULLBACK_SANITIZE MATCHES fuzzer)
  add_subdirectory(fuzz)
endif()
if(PULLBACK_CUDA OR PULLBACK_EMULATE_CUDA)
  add_subdirectory(cuda)
endif()

cmake_minimum_required(VERSION 3.25)
project(pullback VERSION 0.1.0 LANGUAGES CXX)

option(PULLBACK_TESTS "Build the C++ tests" ${PROJECT_IS_TOP_LEVEL})
option(PULLBACK_EXAMPLES "Build the C++ examples" ${PROJECT_IS_TOP_LEVEL})
option(PULLBACK_PYTHON "Build the Python module" OFF)
find_program(PULLBACK_NVCC nvcc NO_CACHE)
if(PULLBACK_NVCC OR CMAKE_CUDA_COMPILER OR DEFINED ENV{CUDACXX})
  set(nvcc_found ON)
endif()
option(PULLBACK_CUDA "Build the CUDA back end" ${nvcc_found})
option(PULLBACK_EMULATE_CUDA "Build the CUDA kernels for the host too, to test without a GPU" OFF)
set(PULLBACK_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
# Back ends are loaded from beside the library.
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
set(CMAKE_INSTALL_RPATH $ORIGIN)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers>")
if(NOT CMAKE_BUILD_TYPE)  # inside a project that chose none, kernels must still be fast
  add_compile_options(-O3 -DNDEBUG)
endif()
if(PULLBACK_SANITIZE)
  add_compile_options(-fsanitize=${PULLBACK_SANITIZE} -fno-sanitize-recover=all)
  add_link_options(-fsanitize=${PULLBACK_SANITIZE})
endif()

# Where the system has no Eigen, a wheel's build finds the one that it installed from PyPI.
list(TRANSFORM CMAKE_PREFIX_PATH APPEND /cmeel.prefix OUTPUT_VARIABLE pypi_prefixes)
find_package(Eigen3 3.4 REQUIRED NO_MODULE PATHS ${pypi_prefixes})
find_package(Threads REQUIRED)

# Every source in these folders is part of the library, so a new op needs no line here.
set(modules core autograd ops train)
list(TRANSFORM modules APPEND /*.cpp OUTPUT_VARIABLE source_patterns)
list(TRANSFORM modules APPEND /include OUTPUT_VARIABLE include_folders)
list(TRANSFORM include_folders APPEND /pullback/*.h OUTPUT_VARIABLE header_patterns)
file(GLOB sources CONFIGURE_DEPENDS ${source_patterns} autograd/*/*.cpp ops/*/*.cpp)
file(GLOB headers CONFIGURE_DEPENDS ${header_patterns})

add_library(pullback SHARED ${sources})
add_library(pullback::pullback ALIAS pullback)
target_sources(pullback PUBLIC FILE_SET HEADERS BASE_DIRS ${include_folders} FILES ${headers})
target_compile_features(pullback PUBLIC cxx_std_20)
target_include_directories(pullback PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(pullback PRIVATE Eigen3::Eigen Threads::Threads ${CMAKE_DL_LIBS})
# A scalar op makes dozens of calls within the library, which these keep direct.
target_compile_options(pullback PRIVATE $<$<CONFIG:Release>:-O2> -fno-semantic-interposition)
set_source_files_properties(core/foreign.cpp PROPERTIES
  COMPILE_OPTIONS $<$<CONFIG:Release>:-O3>)  # its loops convert whole images
target_link_options(pullback PRIVATE -Wl,-Bsymbolic-functions)

# A shared object that exports only its kernel table. Builds for different instruction sets hold
# inline functions of the same names, and these must never stand in for each other.
function(pullback_add_backend name)
  add_library(${name} MODULE ${ARGN})
  target_include_directories(${name} PRIVATE ${pullback_SOURCE_DIR})
  target_link_libraries(${name} PRIVATE pullback)
  target_link_options(${name} PRIVATE
    LINKER:--version-script=${pullback_SOURCE_DIR}/backends/exports.map)
  if(NOT PULLBACK_SANITIZE)
    target_link_options(${name} PRIVATE LINKER:--no-undefined)
  endif()
endfunction()

add_subdirectory(backends/cpu)
if(PULLBACK_CUDA)
  add_subdirectory(backends/cuda)
endif()
add_subdirectory(train)
if(PULLBACK_EXAMPLES)
  add_subdirectory(examples)
endif()
if(PULLBACK_PYTHON)
  add_subdirectory(bindings)
endif()
include(cmake/install.cmake)
if(PULLBACK_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()

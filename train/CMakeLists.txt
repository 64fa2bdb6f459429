# The parts of train/ that need a package. Each is built where its package is found. The wheel does
# without MPI, since Python uses mpi4py.
option(PULLBACK_MPI "Build pullback::mpi where MPI is found" ON)

# Where the system has no nlohmann-json, a wheel's build finds the one that it installed from PyPI.
list(TRANSFORM CMAKE_PREFIX_PATH APPEND /nlohmann_json/include OUTPUT_VARIABLE pypi_folders)
find_path(NLOHMANN_JSON_INCLUDE nlohmann/json.hpp PATHS ${pypi_folders})
if(NLOHMANN_JSON_INCLUDE)
  target_sources(pullback PRIVATE
    checkpoint/files.cpp checkpoint/header.cpp checkpoint/safetensors.cpp)
  target_include_directories(pullback SYSTEM PRIVATE ${NLOHMANN_JSON_INCLUDE})
elseif(PULLBACK_PYTHON)
  message(FATAL_ERROR "The Python module needs nlohmann-json (nlohmann-json3-dev on Debian)")
else()
  message(STATUS "No nlohmann-json: save and load are left out of the C++ library")
  target_sources(pullback PRIVATE checkpoint/absent.cpp)
endif()

if(PULLBACK_MPI AND NOT SKBUILD)
  set(MPI_CXX_SKIP_MPICXX ON)
  find_package(MPI QUIET COMPONENTS CXX)
endif()
if(PULLBACK_MPI AND MPI_CXX_FOUND)
  add_library(pullback_mpi SHARED mpi/world.cpp)
  add_library(pullback::mpi ALIAS pullback_mpi)
  set_target_properties(pullback_mpi PROPERTIES EXPORT_NAME mpi)
  target_link_libraries(pullback_mpi PUBLIC pullback PRIVATE MPI::MPI_CXX)
endif()

# The Python package, assembled in the build folder so that PYTHONPATH=build/python imports it.
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m pybind11 --cmakedir
  OUTPUT_VARIABLE pybind11_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
# define.cpp calls into pybind11::detail, which any minor release may change. To allow a newer one,
# test it and raise the bound here, in pyproject.toml and in scripts/requirements.txt.
find_package(pybind11 3...<3.2 CONFIG REQUIRED)

set(package ${PROJECT_BINARY_DIR}/python/pullback)
file(MAKE_DIRECTORY ${package})
file(GLOB binding_sources CONFIGURE_DEPENDS *.cpp)
set(python_sources ${CMAKE_CURRENT_SOURCE_DIR}/python/pullback)
file(GLOB_RECURSE package_files CONFIGURE_DEPENDS RELATIVE ${python_sources}
  ${python_sources}/*.py ${python_sources}/py.typed)
foreach(name IN LISTS package_files)
  cmake_path(GET name PARENT_PATH folder)
  file(MAKE_DIRECTORY ${package}/${folder})
  file(CREATE_LINK ${python_sources}/${name} ${package}/${name} SYMBOLIC)
endforeach()

Python_add_library(pullback_python MODULE WITH_SOABI ${binding_sources})
set_target_properties(pullback_python PROPERTIES
  OUTPUT_NAME _core LIBRARY_OUTPUT_DIRECTORY ${package} CXX_VISIBILITY_PRESET hidden)
target_include_directories(pullback_python PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(pullback_python PRIVATE pullback pybind11::headers)
# The work is in the library, so more optimisation here would only slow the build.
target_compile_options(pullback_python PRIVATE $<$<CONFIG:Release>:-O1> -fvisibility-inlines-hidden)
set_source_files_properties(module.cpp PROPERTIES
  COMPILE_DEFINITIONS PULLBACK_VERSION="${PROJECT_VERSION}")

add_custom_command(TARGET pullback_python POST_BUILD
  COMMAND ${Python_EXECUTABLE} -B ${CMAKE_CURRENT_SOURCE_DIR}/write_stubs.py ${package})

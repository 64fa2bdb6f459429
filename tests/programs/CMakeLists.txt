# Small programs that pytest runs, to test C++ against other software and under mpirun.
add_executable(copy_checkpoint copy_checkpoint.cpp)
target_link_libraries(copy_checkpoint PRIVATE pullback)

if(TARGET pullback::mpi)
  add_executable(ranks ranks.cpp)
  target_link_libraries(ranks PRIVATE pullback::mpi)
endif()

if(NOT NLOHMANN_JSON_INCLUDE)
  set_source_files_properties(../cpp/checkpoint_test.cpp TARGET_DIRECTORY pullback_tests
    PROPERTIES HEADER_FILE_ONLY ON)
endif()

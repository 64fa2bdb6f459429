# One build of the same sources per instruction set. core/device.cpp picks among them at run time.
set(flags_baseline "")
set(flags_avx2 -mavx2 -mfma -mbmi2 -mf16c -mtune=haswell)
set(flags_avx512 ${flags_avx2} -mavx512vl -mavx512dq -mavx512bw -mtune=skylake-avx512
    -mprefer-vector-width=512)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(all_sets baseline avx2 avx512)
else()
  set(all_sets baseline)
endif()
set(PULLBACK_CPU_SETS ${all_sets} CACHE STRING "The builds of the CPU back end")

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
# Distances must round alike on every back end, or ties would fall differently.
set_source_files_properties(point_cloud/knn.cpp PROPERTIES COMPILE_OPTIONS -ffp-contract=off)

foreach(set IN LISTS PULLBACK_CPU_SETS)
  pullback_add_backend(pullback_cpu_${set} ${sources})
  target_link_libraries(pullback_cpu_${set} PRIVATE Eigen3::Eigen)
  target_compile_definitions(pullback_cpu_${set} PRIVATE PULLBACK_CPU_SET="${set}")
  target_compile_options(pullback_cpu_${set} PRIVATE ${flags_${set}} -ffp-contract=fast
    -fno-math-errno -fno-trapping-math -fno-strict-aliasing -fvisibility=hidden -Wno-psabi)
endforeach()

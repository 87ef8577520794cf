cmake_minimum_required(VERSION 3.16)
project(ray_ascend_examples C CXX)
set(CMAKE_CXX_STANDARD 17)

find_package(ray-ascend 0.1 REQUIRED)

add_executable(all_reduce all_reduce.c)
target_link_libraries(all_reduce ray_ascend::static)

add_executable(read_object read_object.cpp)
target_link_libraries(read_object ray_ascend::shared)

set(RAY_CPP "" CACHE PATH "The ray/cpp folder that `pip install ray-cpp` makes")
if(RAY_CPP)
  add_library(ray_actors_code OBJECT ray_actors.cpp)
  set_target_properties(ray_actors_code PROPERTIES POSITION_INDEPENDENT_CODE ON)
  target_compile_definitions(ray_actors_code PRIVATE _GLIBCXX_USE_CXX11_ABI=0)
  target_include_directories(ray_actors_code SYSTEM PRIVATE "${RAY_CPP}/include")
  target_link_libraries(ray_actors_code ray_ascend::shared "${RAY_CPP}/lib/libray_api.so" pthread)

  add_executable(ray_actors)
  add_library(trainer SHARED)
  target_link_libraries(ray_actors ray_actors_code)
  target_link_libraries(trainer ray_actors_code)
endif()

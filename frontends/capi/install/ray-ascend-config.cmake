# Defines ray_ascend::shared and ray_ascend::static.

if(TARGET ray_ascend::shared)
  return()
endif()

get_filename_component(_ray_ascend_prefix "${CMAKE_CURRENT_LIST_DIR}/../../.." REALPATH)

add_library(ray_ascend::shared SHARED IMPORTED)
set_target_properties(ray_ascend::shared PROPERTIES
  IMPORTED_LOCATION "${_ray_ascend_prefix}/lib/libray_ascend.so.1"
  IMPORTED_SONAME libray_ascend.so.1
  INTERFACE_INCLUDE_DIRECTORIES "${_ray_ascend_prefix}/include")

add_library(ray_ascend::static STATIC IMPORTED)
set_target_properties(ray_ascend::static PROPERTIES
  IMPORTED_LOCATION "${_ray_ascend_prefix}/lib/libray_ascend.a"
  INTERFACE_INCLUDE_DIRECTORIES "${_ray_ascend_prefix}/include"
  INTERFACE_LINK_LIBRARIES "pthread;dl;m;rt;util")

unset(_ray_ascend_prefix)

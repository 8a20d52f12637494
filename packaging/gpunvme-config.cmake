# find_package(gpunvme) gives the target gpunvme::gpunvme, for C, C++ and CUDA.
if(NOT TARGET gpunvme::gpunvme)
  get_filename_component(_gpunvme_lib "${CMAKE_CURRENT_LIST_DIR}/../.." REALPATH)
  get_filename_component(_gpunvme_include "${_gpunvme_lib}/@INCLUDE_FROM_LIB@" ABSOLUTE)
  add_library(gpunvme::gpunvme SHARED IMPORTED)
  set_target_properties(gpunvme::gpunvme PROPERTIES
    IMPORTED_LOCATION "${_gpunvme_lib}/libgpunvme.so.0"
    IMPORTED_SONAME libgpunvme.so.0
    INTERFACE_INCLUDE_DIRECTORIES "${_gpunvme_include}")
  unset(_gpunvme_lib)
  unset(_gpunvme_include)
endif()

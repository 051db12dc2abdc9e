# The Metal backend binds torch's tensors, so it is part of a library that links to torch.
set(BNB_METAL_FOLDER ${CMAKE_CURRENT_LIST_DIR})

function(add_metal_backend target)
  # Metal compiles one string at run time, so the headers and shaders are joined in order.
  set(shaders "")
  foreach(name
      ../format/portable.h ../format/codebook4.h ../format/scales.h ../format/scale_search.h ../format/nearest.h
      ../format/int8.h ../format/optimizer.h
      arguments.h common.metal codecs.metal product.metal int8.metal optimizer.metal)
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${BNB_METAL_FOLDER}/${name})
    file(READ ${BNB_METAL_FOLDER}/${name} text)
    string(REGEX REPLACE "#pragma once|#include \"[^\"]*\"" "" text "${text}")
    string(APPEND shaders "${text}")
  endforeach()
  file(CONFIGURE OUTPUT shaders.metal CONTENT "@shaders@" @ONLY)
  file(CONFIGURE OUTPUT shaders.inc CONTENT "R\"metal(@shaders@)metal\"" @ONLY)

  target_include_directories(${target} PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
  foreach(name backend.cpp launch.cpp self_check.cpp ../check/bench.cpp ../check/problems.cpp)
    cmake_path(ABSOLUTE_PATH name BASE_DIRECTORY ${BNB_METAL_FOLDER} NORMALIZE)
    target_sources(${target} PRIVATE ${name})
  endforeach()
endfunction()

# The native build. Each part is optional, so that a release can build it once and share it:
#   BNB_KERNELS   cpu, cuda or "cpu;cuda"      kernel libraries, which need neither torch nor Python
#   BNB_TORCH_ROOT and BNB_TORCH_VERSION       the operator library for that torch folder and minor version
#   pybind11_DIR                               the module that reports on the build
#   BNB_CHECK                                  check_kernels, which tests a CPU library without Python
cmake_minimum_required(VERSION 4.4)
project(bnb_ops LANGUAGES CXX)

# A wheel must load with an old libstdc++, so it takes its manylinux image's compiler. Cross compilers trail too.
if(DEFINED ENV{AUDITWHEEL_PLAT} OR CMAKE_CROSSCOMPILING)
  set(oldest_gcc 14)
else()
  set(oldest_gcc 16)
endif()
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS oldest_gcc)
  message(FATAL_ERROR "bnb_ops needs GCC ${oldest_gcc} or later, and ${CMAKE_CXX_COMPILER} is "
    "${CMAKE_CXX_COMPILER_VERSION}. Name a newer one in CXX, and delete ${CMAKE_BINARY_DIR}.")
endif()

set(BNB_KERNELS "cpu" CACHE STRING "Kernel libraries to build")
set(BNB_CUDA_ARCHITECTURES "" CACHE STRING "As in TORCH_CUDA_ARCH_LIST; empty for all")
option(BNB_WERROR "Treat warnings as errors" OFF)

set(CMAKE_CXX_STANDARD 23)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_SKIP_RPATH ON) # torch is loaded first, from wherever the user has it
set(CMAKE_SHARED_MODULE_PREFIX "")
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
include_directories(${PROJECT_SOURCE_DIR})
if(MSVC)
  # The traditional preprocessor cannot forward __VA_ARGS__, and the kernels' templates outgrow a plain object file.
  set(conforming /Zc:preprocessor /Zc:__cplusplus /permissive- /bigobj /utf-8)
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${conforming}>" "$<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=/Zc:preprocessor>")
  add_compile_definitions(NOMINMAX)
else()
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;$<$<BOOL:${BNB_WERROR}>:-Werror>>")
endif()

if("cpu" IN_LIST BNB_KERNELS)
  add_subdirectory(cpu)
endif()

if("cuda" IN_LIST BNB_KERNELS)
  add_subdirectory(cuda)
endif()

if(BNB_TORCH_ROOT)
  add_subdirectory(ops)
endif()

if(BNB_CHECK)
  add_executable(check_kernels check/main.cpp check/bench.cpp check/problems.cpp)
  target_link_libraries(check_kernels PRIVATE ${CMAKE_DL_LIBS})
endif()

if(pybind11_DIR)
  find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(pybind11 CONFIG REQUIRED)
  pybind11_add_module(_runtime NO_EXTRAS module.cpp)
  install(TARGETS _runtime LIBRARY DESTINATION .)
  # With these, the package can compile its operators for a torch that it was not built with.
  install(DIRECTORY check cpu format metal ops DESTINATION lib/source)
  install(FILES CMakeLists.txt backend.h DESTINATION lib/source)
endif()

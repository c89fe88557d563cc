// Gives a kernel an entry that takes packed arguments, and tells device.py about its parameters.
#pragma once

#include <cstring>
#include <tuple>

#include "signature.cuh"

namespace executor {

// The packed arguments lie outside every array, so this copies them without the access check.
extern "C" void executor_read_argument(void* target, const char* source, size_t bytes);

template <class... Parameters>
void call(void (*kernel)(Parameters...), const char* packed) {
  std::tuple<Parameters...> arguments;
  std::apply(
      [&](auto&... each) {
        ((executor_read_argument(&each, packed, sizeof each), packed += sizeof each), ...);
      },
      arguments);
  std::apply(kernel, arguments);
}

template <class Codes>
struct Listed;

template <int... kCodes>
struct Listed<dragonrt_signature::Codes<kCodes...>> {
  static constexpr int kValues[] = {kCodes..., -1};
};

constexpr int first(int value, int = 0, int = 0) { return value; }

}  // namespace executor

#define EXECUTOR_ENTRY(name, launch_bounds, cluster_dims)                              \
  extern "C" void name##_entry(const char* packed) { executor::call(::name, packed); } \
  extern "C" int name##_max_threads() { return executor::first launch_bounds; }        \
  extern "C" int name##_cluster_blocks() { return executor::first cluster_dims; }      \
  extern "C" const int* name##_codes() {                                               \
    return executor::Listed<dragonrt_signature::codes_of<decltype(::name)>>::kValues;  \
  }

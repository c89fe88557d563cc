// The host version of kernels/ptx/global.cuh.
#pragma once

#include "ptx/types.cuh"

namespace ptx {

template <class Element>
void store_if(bool condition, Element& target, Element value) {
  if (condition) target = value;
}

template <class Element>
u32 load_bits_if(bool condition, const Element& source) {
  return condition ? reinterpret_cast<const Choose<sizeof(Element) == 4, u32, u16>&>(source) : 0;
}

template <class Element>
void walk(Element*& pointer, i64 bytes) {
  pointer = (Element*)((char*)pointer + bytes);
}

inline void load_once(float (&x)[4], const float* source) {
  struct alignas(16) Floats {
    float at[4];
  };
  for (int i = 0; i < 4; ++i) x[i] = reinterpret_cast<const Floats*>(source)->at[i];
}

inline void load_read_only(float (&x)[4], const float* source) { load_once(x, source); }

inline void load_with_neighbours(u32 (&words)[4], const void* source) {
  struct alignas(16) Words {
    u32 at[4];
  };
  for (int i = 0; i < 4; ++i) words[i] = static_cast<const Words*>(source)->at[i];
}

inline void store_past_l1(void* target, const u32* words) {
  struct alignas(16) Words {
    u32 at[4];
  };
  *static_cast<Words*>(target) = {words[0], words[1], words[2], words[3]};
}

inline void store_8_bytes_if(bool condition, void* target, const u32* words) {
  if (condition) *static_cast<u64*>(target) = u64(words[1]) << 32 | words[0];
}

inline void store_16_bytes_if(bool condition, void* target, const u32* words) {
  if (condition) store_past_l1(target, words);
}

}  // namespace ptx

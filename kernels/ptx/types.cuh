// The operand types of the instructions in this folder, and a few type traits, since NVRTC has no
// standard headers.
#pragma once

#include "signature.cuh"

#define DEVICE __device__ __forceinline__

using i8 = signed char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

struct Half {
  u16 bits;
};

struct BFloat16 {
  u16 bits;
};

template <>
inline constexpr int dragonrt_signature::kType<Half> = dragonrt_signature::kType<__half>;
template <>
inline constexpr int dragonrt_signature::kType<BFloat16> = dragonrt_signature::kType<__nv_bfloat16>;

// std::is_same_v
template <class A, class B>
constexpr bool kSame = false;
template <class A>
constexpr bool kSame<A, A> = true;

template <bool kFirst, class First, class Second>
struct Choice {
  using Type = First;
};
template <class First, class Second>
struct Choice<false, First, Second> {
  using Type = Second;
};
// std::conditional_t
template <bool kFirst, class First, class Second>
using Choose = typename Choice<kFirst, First, Second>::Type;

namespace ptx {

// One lane's share of a 16 x 16 block. common/fragment.cuh says which elements those are.
struct Operand {
  u32 pair[4];
};

template <class Sum>
struct Sums {
  Sum value[8];
};

using Accumulator = Sums<float>;

template <class Element>
using SumOf = Choose<kSame<Element, i8>, int, float>;

// A barrier in shared memory that counts arrivals and bytes; see mbarrier.cuh.
struct alignas(8) Mbarrier {
  u64 word;
};

// A TMA descriptor. The driver encodes it, and a kernel takes it as a __grid_constant__ parameter.
struct alignas(64) TensorMap {
  u64 words[16];
};

}  // namespace ptx

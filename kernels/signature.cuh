// Tells the launch layer a kernel's parameter types, as the compiler sees them. Each becomes a
// number, 1000 * size + 100 * kind + type, where the kind is 0 for a value, 1 for a pointer and 2
// for a pointer to const. The numbers appear in the mangled name of `probe`.
// dragonrt/runtime/signature.py reads them and lists the types in this order.
// It is included before every template, whose macros might otherwise rewrite it.
#pragma once

struct __half;
struct __nv_bfloat16;

namespace dragonrt_signature {

template <class T>
constexpr int kType = 0;  // void, a structure or anything else that is only bytes to Python
template <class T>
constexpr int kType<const T> = kType<T>;
template <class T>
constexpr int kType<volatile T> = kType<T>;
template <class T>
constexpr int kType<const volatile T> = kType<T>;

// clang-format off
template <> inline constexpr int kType<bool> = 1;
template <> inline constexpr int kType<char> = 2;
template <> inline constexpr int kType<signed char> = 2;
template <> inline constexpr int kType<unsigned char> = 3;
template <> inline constexpr int kType<short> = 4;
template <> inline constexpr int kType<unsigned short> = 5;
template <> inline constexpr int kType<int> = 6;
template <> inline constexpr int kType<unsigned> = 7;
template <> inline constexpr int kType<long long> = 8;
template <> inline constexpr int kType<unsigned long long> = 9;
template <> inline constexpr int kType<long> = sizeof(long) == 8 ? 8 : 6;
template <> inline constexpr int kType<unsigned long> = sizeof(long) == 8 ? 9 : 7;
template <> inline constexpr int kType<__half> = 10;
template <> inline constexpr int kType<__nv_bfloat16> = 11;
template <> inline constexpr int kType<float> = 12;
template <> inline constexpr int kType<double> = 13;
// clang-format on

template <class T>
constexpr int type_of_value() {
  if constexpr (__is_enum(T)) {
    return kType<__underlying_type(T)>;
  } else {
    return kType<T>;
  }
}

template <class T>
constexpr int kCode = 1000 * sizeof(T) + type_of_value<T>();
template <class T>
constexpr int kCode<T*> = 1000 * sizeof(T*) + 100 + kType<T>;
template <class T>
constexpr int kCode<const T*> = 1000 * sizeof(T*) + 200 + kType<T>;
// Plain char is how C spells "any bytes".
template <>
inline constexpr int kCode<char*> = kCode<void*>;
template <>
inline constexpr int kCode<const char*> = kCode<const void*>;

template <int... kCodes>
struct Codes {};

// A name that is no kernel, because the preprocessor removed it, gets the single code 0.
template <class NoKernel>
struct Of {
  using Type = Codes<0>;
};

template <int kIndex, class... Types>
struct Nth;

template <int kIndex, class First, class... Others>
struct Nth<kIndex, First, Others...> : Nth<kIndex - 1, Others...> {};

template <class First, class... Others>
struct Nth<0, First, Others...> {
  using Type = First;
};

template <class... Parameters>
struct Of<void(Parameters...)> {
  using Type = Codes<kCode<Parameters>...>;
  static constexpr int kCount = sizeof...(Parameters);
  template <int kIndex>
  using Parameter = typename Nth<kIndex, Parameters...>::Type;
};

template <class Kernel>
using codes_of = typename Of<Kernel>::Type;

template <class Codes>
__global__ void probe() {}

}  // namespace dragonrt_signature

// dragonrt/runtime/params.py appends these to each of the project's own kernels, so that a
// structure which the host packs differently does not compile.
#define DRAGONRT_PARAMETER(kernel, index) \
  dragonrt_signature::Of<decltype(::kernel)>::Parameter<index>

// NVRTC has no offsetof without a header, and its older releases lack the usual builtin.
#ifdef __CUDACC_RTC__
#define DRAGONRT_OFFSET(type, field) __INTADDR__(&((type*)0)->field)
#else
#define DRAGONRT_OFFSET(type, field) __builtin_offsetof(type, field)
#endif

#define DRAGONRT_ASSERT_COUNT(kernel, count)                                 \
  static_assert(dragonrt_signature::Of<decltype(::kernel)>::kCount == count, \
                "the host passes " #count " parameters")

#define DRAGONRT_ASSERT_SIZE(kernel, index, size)                  \
  static_assert(sizeof(DRAGONRT_PARAMETER(kernel, index)) == size, \
                "the host passes " #size " bytes as parameter " #index)

#define DRAGONRT_ASSERT_FIELD(kernel, index, field, offset, size)                      \
  static_assert(DRAGONRT_OFFSET(DRAGONRT_PARAMETER(kernel, index), field) == offset && \
                    sizeof(((DRAGONRT_PARAMETER(kernel, index)*)0)->field) == size,    \
                "the host puts " #field " at offset " #offset ", in " #size " bytes")

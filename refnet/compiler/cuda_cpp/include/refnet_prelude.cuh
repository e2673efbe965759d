// Included before every source that load_cuda compiles.

// nvcc gives every file these, by way of the host's headers. NVRTC does not.
#ifdef __CUDACC_RTC__
typedef unsigned int uint;
typedef unsigned short ushort;
#define INFINITY __builtin_bit_cast(float, 0x7f800000)
#define NAN __builtin_bit_cast(float, 0x7fc00000)
#define HUGE_VALF INFINITY
#define HUGE_VAL double(INFINITY)
#define M_E 2.71828182845904523536
#define M_LOG2E 1.44269504088896340736
#define M_LOG10E 0.43429448190325182765
#define M_LN2 0.69314718055994530942
#define M_LN10 2.30258509299404568402
#define M_PI 3.14159265358979323846
#define M_PI_2 1.57079632679489661923
#define M_PI_4 0.78539816339744830962
#define M_1_PI 0.31830988618379067154
#define M_2_PI 0.63661977236758134308
#define M_2_SQRTPI 1.12837916709551257390
#define M_SQRT2 1.41421356237309504880
#define M_SQRT1_2 0.70710678118654752440
#endif

// PTX does not tell a pointer from an integer, or a __half from a struct. So the compiler is asked
// for the types of the kernel's parameters, and leaves its answer in the PTX as a variable.
struct __half;
struct __half2;
struct __nv_bfloat16;
struct __nv_bfloat162;
struct __nv_fp8_e4m3;
struct __nv_fp8x2_e4m3;
struct __nv_fp8x4_e4m3;
struct __nv_fp8_e5m2;
struct __nv_fp8x2_e5m2;
struct __nv_fp8x4_e5m2;

namespace refnet_types {

// A type's letter in NumPy, or 'V' for a struct or void.
template <class T, bool = __is_enum(T)> constexpr char letter = 'V';
template <class T> constexpr char letter<T, true> = letter<__underlying_type(T)>;
template <> constexpr char letter<bool> = '?';
template <> constexpr char letter<char> = 'b';
template <> constexpr char letter<signed char> = 'b';
template <> constexpr char letter<unsigned char> = 'B';
template <> constexpr char letter<short> = 'h';
template <> constexpr char letter<unsigned short> = 'H';
template <> constexpr char letter<int> = 'i';
template <> constexpr char letter<unsigned> = 'I';
template <> constexpr char letter<long> = sizeof(long) == 8 ? 'q' : 'i';
template <> constexpr char letter<unsigned long> = sizeof(long) == 8 ? 'Q' : 'I';
template <> constexpr char letter<long long> = 'q';
template <> constexpr char letter<unsigned long long> = 'Q';
template <> constexpr char letter<__half> = 'e';
template <> constexpr char letter<__nv_bfloat16> = 'E';
template <> constexpr char letter<float> = 'f';
template <> constexpr char letter<double> = 'd';

// What a pointer points to: the letter of its elements, and as a digit how many make a vector.
template <char LETTER, int LENGTH> struct Elements { char type = LETTER, length = '0' + LENGTH; };
template <class T> struct Pointee : Elements<letter<T>, 1> {};
template <> struct Pointee<__half2> : Elements<'e', 2> {};
template <> struct Pointee<__nv_bfloat162> : Elements<'E', 2> {};

// NumPy has no letters for float8, so 'x' stands for e4m3 and 'y' for e5m2.
template <> struct Pointee<__nv_fp8_e4m3> : Elements<'x', 1> {};
template <> struct Pointee<__nv_fp8x2_e4m3> : Elements<'x', 2> {};
template <> struct Pointee<__nv_fp8x4_e4m3> : Elements<'x', 4> {};
template <> struct Pointee<__nv_fp8_e5m2> : Elements<'y', 1> {};
template <> struct Pointee<__nv_fp8x2_e5m2> : Elements<'y', 2> {};
template <> struct Pointee<__nv_fp8x4_e5m2> : Elements<'y', 4> {};

#define REFNET_VECTOR(T, LENGTH) \
    template <> struct Pointee<T> : Elements<letter<decltype(T::x)>, LENGTH> {};
#define REFNET_VECTORS(T) \
    REFNET_VECTOR(T##1, 1) REFNET_VECTOR(T##2, 2) REFNET_VECTOR(T##3, 3) REFNET_VECTOR(T##4, 4)
#define REFNET_ALIGNED_VECTORS(T) REFNET_VECTOR(T##4_16a, 4) REFNET_VECTOR(T##4_32a, 4)

// CUDA 13 deprecates double4 and its like for double4_16a and double4_32a, and would warn here.
#pragma nv_diagnostic push
#pragma nv_diag_suppress 1215, 1444
REFNET_VECTORS(short) REFNET_VECTORS(ushort) REFNET_VECTORS(int) REFNET_VECTORS(uint)
REFNET_VECTORS(long) REFNET_VECTORS(ulong) REFNET_VECTORS(longlong) REFNET_VECTORS(ulonglong)
REFNET_VECTORS(float) REFNET_VECTORS(double)
#pragma nv_diagnostic pop
#if __CUDACC_VER_MAJOR__ >= 13
REFNET_ALIGNED_VECTORS(long) REFNET_ALIGNED_VECTORS(ulong) REFNET_ALIGNED_VECTORS(longlong)
REFNET_ALIGNED_VECTORS(ulonglong) REFNET_ALIGNED_VECTORS(double)
#endif

// These overloads see through const, volatile, and the rows of a parameter such as float x[][4].
template <class T> constexpr Pointee<T> pointee(const volatile T*) { return {}; }
template <class T, int N> constexpr auto pointee(const volatile T (*)[N]) {
    return pointee((T*)nullptr);
}
constexpr Pointee<void> pointee(...) { return {}; }  // a pointer to a function

template <class T> struct Code : Elements<letter<T>, 1> { char is_pointer = ' '; };
template <class T> struct Code<T*> : decltype(pointee((T*)nullptr)) { char is_pointer = '*'; };
template <int N> struct Text { char characters[N]; };

// First a star or a space for each parameter, then a letter for each, and then a digit for each:
// "* fi41." for (float4*, int).
template <class... T> constexpr Text<3 * sizeof...(T) + 1> of(void (*)(T...)) {
    return {{Code<T>().is_pointer..., Code<T>().type..., Code<T>().length..., '.'}};
}

}  // namespace refnet_types

// Included before every source that load_cuda compiles.

// nvcc gives every file these, by way of the host's headers. NVRTC does not.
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

// PTX does not tell a pointer from an integer, or a __half from a struct. So the compiler is asked
// for the types of the kernel's parameters, and leaves its answer in the PTX as a variable.
struct __half;
struct __nv_bfloat16;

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

template <class T> constexpr char pointee_letter = letter<T>;
template <class T> constexpr char pointee_letter<const T> = letter<T>;

// First a star or a space for each parameter, and then a letter for each: "* fi." for (float*, int).
template <class T> struct Code { char is_pointer = ' ', type = letter<T>; };
template <class T> struct Code<T*> { char is_pointer = '*', type = pointee_letter<T>; };
template <int N> struct Text { char characters[N]; };

template <class... T> constexpr Text<2 * sizeof...(T) + 1> of(void (*)(T...)) {
    return {{Code<T>().is_pointer..., Code<T>().type..., '.'}};
}

}  // namespace refnet_types

// The register types of a target, which defines kRegisterBytes first.
//
// Every header in this folder is included inside a target's anonymous namespace, so none may
// include anything itself.

// Unrolled tiles take minutes to compile where every access is checked or every product is a call.
#if defined(TOKENMILL_SANITISED) || defined(TOKENMILL_PORTABLE)
#define INLINE inline
#define UNROLL
#else
#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 64")
#endif
#define NOINLINE __attribute__((noinline))
#define KEEP_LOOP _Pragma("GCC unroll 1")

constexpr int kRegisterLanes = kRegisterBytes / 4;
constexpr int kRegisters = kLanes / kRegisterLanes;  // In one logical vector.

typedef float FloatRegister __attribute__((vector_size(kRegisterBytes)));
typedef int32_t IntRegister __attribute__((vector_size(kRegisterBytes)));
typedef uint32_t WordRegister __attribute__((vector_size(kRegisterBytes)));

// The integer products that a target's `dot` adds to each lane.
enum class Dot {
  kShorts,  // Two pairs of signed 16-bit values.
  kBytes,   // Four pairs of signed bytes.
  kSmall,   // Four small unsigned weights times signed bytes. See FormatInfo::center.
  kHalves,  // Two pairs of unsigned weights times signed bytes, to each half of the lane.
};

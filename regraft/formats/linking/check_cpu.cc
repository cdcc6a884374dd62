// Raises an error on a CPU that lacks an instruction set of the library's kernels. This file is
// compiled for any CPU. REGRAFT_FEATURES has LLVM's names of those sets, each between spaces.
#include <stdio.h>
#include <string.h>
#include <tvm/ffi/c_api.h>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

namespace {

// Each missing feature after a space.
char missing[sizeof REGRAFT_FEATURES];

void Note(const char* feature, bool is_present) {
  char word[32];
  int length = snprintf(word, sizeof word, " %s ", feature);
  if (!is_present && strstr(REGRAFT_FEATURES, word)) strncat(missing, word, length - 1);
}

#if defined(__x86_64__)

struct Leaf {
  unsigned a = 0, b = 0, c = 0, d = 0;
  explicit Leaf(unsigned leaf, unsigned part = 0) { __get_cpuid_count(leaf, part, &a, &b, &c, &d); }
};

bool Bit(unsigned word, int at) { return word >> at & 1; }

void NoteFeatures() {
  Leaf basic(1), extended(0x80000001), newer(7), newest(7, 1);
  // An instruction on wide registers also needs a system that saves them.
  unsigned saved = 0;
  if (Bit(basic.c, 27)) asm("xgetbv" : "=a"(saved) : "c"(0) : "edx");
  bool ymm = (saved & 0x06) == 0x06, zmm = ymm && (saved & 0xe0) == 0xe0;
#if defined(__APPLE__)
  zmm = ymm;  // macOS turns that on at the first use.
#endif
  unsigned avx10 = zmm && Bit(newest.d, 19) ? Leaf(0x24).b & 0xff : 0;
  bool apx = Bit(saved, 19) && Bit(newest.d, 21);

  Note("sse3", Bit(basic.c, 0));
  Note("ssse3", Bit(basic.c, 9));
  Note("sse4.1", Bit(basic.c, 19));
  Note("sse4.2", Bit(basic.c, 20));
  Note("sse4a", Bit(extended.c, 6));
  Note("movbe", Bit(basic.c, 22));
  Note("popcnt", Bit(basic.c, 23));
  Note("lzcnt", Bit(extended.c, 5));
  Note("tbm", Bit(extended.c, 21));
  Note("bmi", Bit(newer.b, 3));
  Note("bmi2", Bit(newer.b, 8));
  Note("gfni", Bit(newer.c, 8));
  Note("egpr", apx);
  Note("ndd", apx);
  Note("avx", ymm && Bit(basic.c, 28));
  Note("f16c", ymm && Bit(basic.c, 29));
  Note("fma", ymm && Bit(basic.c, 12));
  Note("fma4", ymm && Bit(extended.c, 16));
  Note("xop", ymm && Bit(extended.c, 11));
  Note("avx2", ymm && Bit(newer.b, 5));
  Note("avxifma", ymm && Bit(newest.a, 23));
  Note("avxneconvert", ymm && Bit(newest.d, 5));
  Note("avxvnni", ymm && Bit(newest.a, 4));
  Note("avxvnniint8", ymm && Bit(newest.d, 4));
  Note("avxvnniint16", ymm && Bit(newest.d, 10));
  Note("avx512f", zmm && Bit(newer.b, 16));
  Note("avx512bf16", zmm && Bit(newest.a, 5));
  Note("avx512bitalg", zmm && Bit(newer.c, 12));
  Note("avx512bw", zmm && Bit(newer.b, 30));
  Note("avx512cd", zmm && Bit(newer.b, 28));
  Note("avx512dq", zmm && Bit(newer.b, 17));
  Note("avx512fp16", zmm && Bit(newer.d, 23));
  Note("avx512ifma", zmm && Bit(newer.b, 21));
  Note("avx512vbmi", zmm && Bit(newer.c, 1));
  Note("avx512vbmi2", zmm && Bit(newer.c, 6));
  Note("avx512vl", zmm && Bit(newer.b, 31));
  Note("avx512vnni", zmm && Bit(newer.c, 11));
  Note("avx512vp2intersect", zmm && Bit(newer.d, 8));
  Note("avx512vpopcntdq", zmm && Bit(newer.c, 14));
  Note("avx10.1", avx10 >= 1);
  Note("avx10.2", avx10 >= 2);
}

#elif defined(__APPLE__)

// A feature that this macOS does not know of counts as present.
bool Has(const char* name) {
  int flag = 1;
  size_t size = sizeof flag;
  sysctlbyname(name, &flag, &size, nullptr, 0);
  return flag;
}

// Every Apple CPU has the rest, but for SVE.
void NoteFeatures() {
  Note("bf16", Has("hw.optional.arm.FEAT_BF16"));
  Note("i8mm", Has("hw.optional.arm.FEAT_I8MM"));
  Note("sve", false);
}

#elif defined(__aarch64__)

// The bits are those of Linux's <asm/hwcap.h>, whose older releases lack some.
void NoteFeatures() {
  unsigned long first = getauxval(AT_HWCAP), second = getauxval(AT_HWCAP2);
  Note("lse", first >> 8 & 1);
  Note("fullfp16", first >> 10 & 1);
  Note("rdm", first >> 12 & 1);
  Note("rcpc", first >> 15 & 1);
  Note("sha3", first >> 17 & 1);
  Note("dotprod", first >> 20 & 1);
  Note("sve", first >> 22 & 1);
  Note("fp16fml", first >> 23 & 1);
  Note("sve2", second >> 1 & 1);
  Note("i8mm", second >> 13 & 1);
  Note("bf16", second >> 14 & 1);
}

#else

void NoteFeatures() {}

#endif

__attribute__((constructor)) void OnLoad() { NoteFeatures(); }

}  // namespace

extern "C" int __tvm_ffi_regraft_check_cpu(void*, const TVMFFIAny*, int32_t, TVMFFIAny*) {
  if (!*missing) return 0;
  const char* parts[] = {"the model needs", missing,
                         ", which this CPU lacks; build it again for this CPU, or for one that "
                         "both machines include"};
  TVMFFIErrorSetRaisedFromCStrParts("RuntimeError", parts, 3);
  return -1;
}

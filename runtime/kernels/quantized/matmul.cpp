// out[m, r] = sum over c of inputs[m, c] * (codes[r, c] - zeros[r, g]) * scales[r, g], in fp32. See codes.py.
// The codes are widened in registers, so memory is read once, at one byte or half a byte a weight.
#include <cstdint>
#include <cstring>
#if defined(__AVX2__) && defined(__F16C__) && defined(__FMA__)
#define HAS_AVX2
#include <immintrin.h>
#endif

namespace {

typedef float Floats __attribute__((vector_size(32)));
enum Format { INT8, FP8, INT4 };

struct Problem {
  const float* inputs;
  const uint8_t* codes;
  const float* scales;
  const int8_t* zeros;
  float* out;
  int64_t tokens, height, width, groups;
};

// 16 codes. An FP8 one comes out as a 256th of its value, and an int4 one 8 too high.
template <Format format>
inline void widen(const uint8_t* at, Floats& first, Floats& second) {
#ifdef HAS_AVX2
  if constexpr (format == INT8) {
    first = _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i*)at)));
    second = _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i*)(at + 8))));
  } else if constexpr (format == FP8) {
    __m256i bits = _mm256_slli_epi16(_mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i*)at)), 7);
    bits = _mm256_and_si256(bits, _mm256_set1_epi16(~0x4000));
    first = _mm256_cvtph_ps(_mm256_castsi256_si128(bits));
    second = _mm256_cvtph_ps(_mm256_extracti128_si256(bits, 1));
  } else {
    __m256i bytes = _mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i*)at));
    first = _mm256_cvtepi32_ps(_mm256_and_si256(bytes, _mm256_set1_epi32(15)));
    second = _mm256_cvtepi32_ps(_mm256_srli_epi32(bytes, 4));
  }
#else
  float values[16];
  for (int lane = 0; lane < 16; ++lane) {
    if constexpr (format == INT8) {
      values[lane] = (int8_t)at[lane];
    } else if constexpr (format == FP8) {
      uint32_t bits = ((uint32_t)(int8_t)at[lane] << 20) & 0x87F00000u;
      std::memcpy(values + lane, &bits, 4);
      values[lane] *= 0x1p112f;
    } else {
      values[lane] = (at[lane % 8] >> (lane / 8 * 4)) & 15;
    }
  }
  std::memcpy(&first, values, 32);
  std::memcpy(&second, values + 8, 32);
#endif
}

// Inductor forbids the compiler to fuse these itself.
inline Floats multiply_add(Floats a, Floats b, Floats c) {
#ifdef HAS_AVX2
  return _mm256_fmadd_ps(a, b, c);
#else
  return a * b + c;
#endif
}

inline Floats load(const float* at) {
  Floats values;
  std::memcpy(&values, at, sizeof values);
  return values;
}

inline float total(Floats s) { return ((s[0] + s[4]) + (s[1] + s[5])) + ((s[2] + s[6]) + (s[3] + s[7])); }

// What a group's widened codes are multiplied by, and what is then added.
template <Format format>
inline Floats scale_of(const Problem& p, int64_t at) {
  return p.scales[at] * (format == FP8 ? 256.f : 1.f) - Floats{};
}

template <Format format>
inline Floats shift_of(const Problem& p, int64_t at) {
  return -p.scales[at] * ((p.zeros ? p.zeros[at] : 0) + (format == INT4 ? 8 : 0)) - Floats{};
}

// ROWS rows of the weight, `apart` from each other, times one token. The scales are applied to each group's sum.
template <Format format, int ROWS>
inline void one_token(const Problem& p, int64_t row, int64_t apart, int64_t token) {
  constexpr int BYTES = format == INT4 ? 8 : 16;
  const int64_t steps = p.width / p.groups / 16, row_bytes = p.width / 16 * BYTES, gap = apart * row_bytes;
  const float* inputs = p.inputs + token * p.width;
  const uint8_t* codes = p.codes + row * row_bytes;
  Floats sums[ROWS] = {};
  for (int64_t group = 0; group < p.groups; ++group) {
    Floats firsts[ROWS] = {}, seconds[ROWS] = {};
    const float* start = inputs;
    for (int64_t step = 0; step < steps; ++step, inputs += 16, codes += BYTES) {
      const Floats low = load(inputs), high = load(inputs + 8);
#pragma GCC unroll 4
      for (int r = 0; r < ROWS; ++r) {
        Floats first, second;
        __builtin_prefetch(codes + r * gap + 512);
        widen<format>(codes + r * gap, first, second);
        firsts[r] = multiply_add(first, low, firsts[r]);
        seconds[r] = multiply_add(second, high, seconds[r]);
      }
    }
    const int64_t at = row * p.groups + group, next = apart * p.groups;
#pragma GCC unroll 4
    for (int r = 0; r < ROWS; ++r) sums[r] = multiply_add(firsts[r] + seconds[r], scale_of<format>(p, at + r * next), sums[r]);
    if (format == INT4 || p.zeros) {
      Floats of_inputs = {};
      for (; start < inputs; start += 16) of_inputs += load(start) + load(start + 8);
#pragma GCC unroll 4
      for (int r = 0; r < ROWS; ++r) sums[r] = multiply_add(of_inputs, shift_of<format>(p, at + r * next), sums[r]);
    }
  }
#pragma GCC unroll 4
  for (int r = 0; r < ROWS; ++r) p.out[token * p.height + row + r * apart] = total(sums[r]);
}

// Two rows times TOKENS tokens, which share the work of dequantizing.
template <Format format, int TOKENS>
inline void several_tokens(const Problem& p, int64_t row, int64_t apart, int64_t token) {
  constexpr int BYTES = format == INT4 ? 8 : 16;
  const int64_t steps = p.width / p.groups / 16, row_bytes = p.width / 16 * BYTES, gap = apart * row_bytes;
  const float* inputs = p.inputs + token * p.width;
  const uint8_t* codes = p.codes + row * row_bytes;
  Floats sums[2][TOKENS] = {};
  for (int64_t group = 0; group < p.groups; ++group) {
    const int64_t at = row * p.groups + group, next = at + apart * p.groups;
    const Floats scale[] = {scale_of<format>(p, at), scale_of<format>(p, next)};
    const Floats shift[] = {shift_of<format>(p, at), shift_of<format>(p, next)};
    for (int64_t step = 0; step < steps; ++step, inputs += 16, codes += BYTES) {
#pragma GCC unroll 2
      for (int r = 0; r < 2; ++r) {
        Floats first, second;
        widen<format>(codes + r * gap, first, second);
        first = multiply_add(first, scale[r], shift[r]);
        second = multiply_add(second, scale[r], shift[r]);
#pragma GCC unroll 4
        for (int t = 0; t < TOKENS; ++t) {
          sums[r][t] = multiply_add(first, load(inputs + t * p.width), sums[r][t]);
          sums[r][t] = multiply_add(second, load(inputs + t * p.width + 8), sums[r][t]);
        }
      }
    }
  }
#pragma GCC unroll 8
  for (int at = 0; at < 2 * TOKENS; ++at) {
    p.out[(token + at / 2) * p.height + row + at % 2 * apart] = total(sums[at % 2][at / 2]);
  }
}

// A core needs several runs of addresses in flight to get its share of the bandwidth, so four rows are read at once.
template <Format format>
void four_rows(const Problem& p, int64_t row, int64_t apart) {
  int64_t token = 0;
  for (; token + 4 <= p.tokens; token += 4) {
    several_tokens<format, 4>(p, row, apart, token);
    several_tokens<format, 4>(p, row + 2 * apart, apart, token);
  }
  for (; token < p.tokens; ++token) one_token<format, 4>(p, row, apart, token);
}

template <Format format>
void multiply(const Problem& p, int threads) {
  const int64_t quarter = p.height / 4;
  if (threads > 1) {
#pragma omp parallel for num_threads(threads) schedule(static)
    for (int64_t row = 0; row < quarter; ++row) four_rows<format>(p, row, quarter);
  } else {
    for (int64_t row = 0; row < quarter; ++row) four_rows<format>(p, row, quarter);
  }
  for (int64_t row = 4 * quarter; row < p.height; ++row) {
    for (int64_t token = 0; token < p.tokens; ++token) one_token<format, 1>(p, row, 0, token);
  }
}

}  // namespace

extern "C" void kernel(const float* inputs, const uint8_t* codes, const float* scales, const int8_t* zeros, float* out,
                       int64_t has_zeros, int64_t format, int64_t tokens, int64_t height, int64_t width, int64_t groups,
                       int64_t threads) {
  const Problem p{inputs, codes, scales, has_zeros ? zeros : nullptr, out, tokens, height, width, groups};
  (format == INT8 ? multiply<INT8> : format == FP8 ? multiply<FP8> : multiply<INT4>)(p, threads);
}

/* Part of vector.h, for AVX-512 F, BW, DQ and VL. */
#include <immintrin.h>

SP_INLINE __mmask16 sp_first_lanes(unsigned count)
{
    return (__mmask16)((1U << count) - 1);
}

/* A short row takes half a vector: a whole one, even masked, would reach into the next line. */
SP_INLINE sp_vector sp_load(const void *from, unsigned count)
{
    if (count <= SP_LANES / 2)
        return _mm512_zextps256_ps512(_mm256_maskz_loadu_ps((__mmask8)sp_first_lanes(count), from));
    return count == SP_LANES ? _mm512_loadu_ps(from)
                             : _mm512_maskz_loadu_ps(sp_first_lanes(count), from);
}

SP_INLINE void sp_store(void *to, sp_vector value, unsigned count)
{
    if (count == SP_LANES)
        _mm512_storeu_ps(to, value);
    else if (count <= SP_LANES / 2)
        _mm256_mask_storeu_ps(to, (__mmask8)sp_first_lanes(count), _mm512_castps512_ps256(value));
    else
        _mm512_mask_storeu_ps(to, sp_first_lanes(count), value);
}

SP_INLINE sp_vector sp_load_halves(const void *from, bool is_fp16, unsigned count)
{
    const __m256i halves = count == SP_LANES
                               ? _mm256_loadu_si256(from)
                               : _mm256_maskz_loadu_epi16(sp_first_lanes(count), from);
    if (is_fp16)
        return _mm512_cvtph_ps(halves);
    return (sp_vector)_mm512_slli_epi32(_mm512_cvtepu16_epi32(halves), 16);
}

SP_INLINE void sp_store_halves(void *to, bool is_fp16, sp_vector value, unsigned count)
{
    const __m256i halves = is_fp16 ? _mm512_maskz_cvtps_ph(0xffff, value, _MM_FROUND_TO_NEAREST_INT)
                                   : _mm512_cvtepi32_epi16((__m512i)sp_round_to_bf16(value));
    if (count == SP_LANES)
        _mm256_storeu_si256(to, halves);
    else
        _mm256_mask_storeu_epi16(to, sp_first_lanes(count), halves);
}

SP_INLINE sp_int_vector sp_load_int8(const void *from, unsigned count)
{
    return (sp_int_vector)_mm512_cvtepu8_epi32(
        count == SP_LANES ? _mm_loadu_si128(from)
                          : _mm_maskz_loadu_epi8(sp_first_lanes(count), from));
}

/* It may read into the scale and bias, which make up for up to 8 lanes. */
SP_INLINE sp_int_vector sp_load_int4(const void *from, unsigned count)
{
    int32_t low, high = 0;
    memcpy(&low, from, sizeof low);
    if (count > SP_LANES / 2)
        memcpy(&high, (const char *)from + sizeof low, sizeof high);
    const __m512i packed = _mm512_mask_set1_epi32(_mm512_set1_epi32(low), 0xff00, high);
    const sp_int_vector shifts = {0, 4, 8, 12, 16, 20, 24, 28, 0, 4, 8, 12, 16, 20, 24, 28};
    return (sp_int_vector)packed >> shifts & 15;
}

SP_INLINE sp_vector sp_broadcast_half(uint16_t half)
{
    return _mm512_cvtph_ps(_mm256_set1_epi16((short)half));
}

/* A whole, aligned vector, past the cache. Only for tasks, whose end makes it visible. */
SP_INLINE void sp_stream(float *to, sp_vector value)
{
    _mm512_stream_ps(to, value);
}

/* Bit i is set where lane i of a comparison holds. */
SP_INLINE unsigned sp_lane_bits(sp_int_vector mask)
{
    return _mm512_movepi32_mask((__m512i)mask);
}

/* Stores the lanes that have their bit set, without gaps, and returns how many. It may write a
 * whole vector. */
SP_INLINE unsigned sp_store_chosen(void *to, sp_vector value, unsigned bits)
{
    _mm512_storeu_ps(to, _mm512_mask_compress_ps(value, (__mmask16)bits, value));
    return (unsigned)__builtin_popcount(bits);
}

SP_INLINE sp_vector sp_multiply_add(sp_vector a, sp_vector b, sp_vector c)
{
    return _mm512_fmadd_ps(a, b, c);
}

SP_INLINE sp_vector sp_square_root(sp_vector value)
{
    return _mm512_sqrt_ps(value);
}

SP_INLINE float sp_sum_lanes(sp_vector value)
{
    return _mm512_reduce_add_ps(value);
}

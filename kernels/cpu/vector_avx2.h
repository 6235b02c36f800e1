/* Part of vector.h, for AVX2 with FMA and F16C. */
#include <immintrin.h>

SP_INLINE __m256i sp_first_lanes(unsigned count)
{
    return (__m256i)((sp_int_vector){0, 1, 2, 3, 4, 5, 6, 7} < (int32_t)count);
}

SP_INLINE __m128 sp_load_quarter(const float *from, unsigned count)
{
    if (count == 4)
        return _mm_loadu_ps(from);
    if (count == 1)
        return (__m128)_mm_loadu_si32(from);
    const __m128 pair = (__m128)_mm_loadu_si64(from);
    return count == 2 ? pair : _mm_movelh_ps(pair, (__m128)_mm_loadu_si32(from + 2));
}

/* Not by mask: that waits for the cache line under the lanes left out, which nothing prefetched. */
SP_INLINE sp_vector sp_load(const void *from, unsigned count)
{
    if (count == SP_LANES)
        return _mm256_loadu_ps(from);
    if (count <= 4)
        return _mm256_zextps128_ps256(sp_load_quarter(from, count));
    return _mm256_set_m128(sp_load_quarter((const float *)from + 4, count - 4), _mm_loadu_ps(from));
}

/* Stores the first `bytes` of 16, an even number. Masked stores are slow on AMD before Zen 4. */
SP_INLINE void sp_store_bytes(char *to, __m128i value, unsigned bytes)
{
    if (bytes == 16) {
        _mm_storeu_si128((void *)to, value);
        return;
    }
    uint64_t rest = (uint64_t)_mm_cvtsi128_si64(value);
    if (bytes & 8) {
        memcpy(to, &rest, 8);
        rest = (uint64_t)_mm_extract_epi64(value, 1);
    }
    if (bytes & 4) {
        memcpy(to + (bytes & 8), &rest, 4);
        rest >>= 32;
    }
    if (bytes & 2)
        memcpy(to + (bytes & 12), &rest, 2);
}

SP_INLINE void sp_store(void *to, sp_vector value, unsigned count)
{
    if (count == SP_LANES) {
        _mm256_storeu_ps(to, value);
        return;
    }
    sp_store_bytes(to, (__m128i)_mm256_castps256_ps128(value), SP_MIN(count, 4) * 4);
    if (count > 4)
        sp_store_bytes((char *)to + 16, (__m128i)_mm256_extractf128_ps(value, 1), (count - 4) * 4);
}

SP_INLINE sp_vector sp_load_halves(const void *from, bool is_fp16, unsigned count)
{
    __m128i halves;
    if (count == SP_LANES) {
        halves = _mm_loadu_si128(from);
    } else { /* pairs by mask, and the last one by itself */
        const __m128i last =
            _mm_cmpeq_epi16(_mm_setr_epi16(1, 2, 3, 4, 5, 6, 7, 8), _mm_set1_epi16((short)count));
        halves = _mm_maskload_epi32(from, _mm256_castsi256_si128(sp_first_lanes(count / 2)));
        halves = _mm_blendv_epi8(halves, _mm_set1_epi16(((const short *)from)[count - 1]), last);
    }
    if (is_fp16)
        return _mm256_cvtph_ps(halves);
    return (sp_vector)_mm256_slli_epi32(_mm256_cvtepu16_epi32(halves), 16);
}

SP_INLINE void sp_store_halves(void *to, bool is_fp16, sp_vector value, unsigned count)
{
    const __m256i rounded = (__m256i)sp_round_to_bf16(value);
    sp_store_bytes(to,
                   is_fp16 ? _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT)
                           : _mm_packus_epi32(_mm256_castsi256_si128(rounded),
                                              _mm256_extracti128_si256(rounded, 1)),
                   count * 2);
}

/* Both may read into the scale and bias, which make up for any lanes that the row lacks. */
SP_INLINE sp_int_vector sp_load_int8(const void *from, unsigned count)
{
    (void)count;
    return (sp_int_vector)_mm256_cvtepu8_epi32(_mm_loadu_si64(from));
}

SP_INLINE sp_int_vector sp_load_int4(const void *from, unsigned count)
{
    (void)count;
    int32_t packed;
    memcpy(&packed, from, sizeof packed);
    return (sp_int_vector)_mm256_set1_epi32(packed) >>
               (sp_int_vector){0, 4, 8, 12, 16, 20, 24, 28} &
           15;
}

SP_INLINE sp_vector sp_broadcast_half(uint16_t half)
{
    return _mm256_cvtph_ps(_mm_set1_epi16((short)half));
}

SP_INLINE void sp_stream(float *to, sp_vector value)
{
    _mm256_stream_ps(to, value);
}

SP_INLINE unsigned sp_lane_bits(sp_int_vector mask)
{
    return (unsigned)_mm256_movemask_ps((__m256)mask);
}

SP_INLINE sp_vector sp_multiply_add(sp_vector a, sp_vector b, sp_vector c)
{
    return _mm256_fmadd_ps(a, b, c);
}

SP_INLINE sp_vector sp_square_root(sp_vector value)
{
    return _mm256_sqrt_ps(value);
}

SP_INLINE float sp_sum_lanes(sp_vector value)
{
    const __m128 four = _mm256_castps256_ps128(value) + _mm256_extractf128_ps(value, 1);
    const __m128 two = four + _mm_movehl_ps(four, four);
    return two[0] + two[1];
}

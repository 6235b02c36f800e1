/* Part of vector.h, for any processor: the compiler maps four lanes to what it has. */

SP_INLINE sp_vector sp_load(const void *from, unsigned count)
{
    sp_vector value = {0};
    if (count == SP_LANES)
        memcpy(&value, from, sizeof value);
    else
        memcpy(&value, from, count * sizeof(float));
    return value;
}

SP_INLINE void sp_store(void *to, sp_vector value, unsigned count)
{
    if (count == SP_LANES)
        memcpy(to, &value, sizeof value);
    else
        memcpy(to, &value, count * sizeof(float));
}

static inline sp_vector sp_load_halves(const void *from, bool is_fp16, unsigned count)
{
    sp_vector value = {0};
    for (unsigned lane = 0; lane < count; lane++)
        value[lane] = (is_fp16 ? sp_from_fp16 : sp_from_bf16)(((const uint16_t *)from)[lane]);
    return value;
}

static inline void sp_store_halves(void *to, bool is_fp16, sp_vector value, unsigned count)
{
    for (unsigned lane = 0; lane < count; lane++)
        ((uint16_t *)to)[lane] = (is_fp16 ? sp_to_fp16 : sp_to_bf16)(value[lane]);
}

/* Both may read into the scale and bias, which make up for any lanes that the row lacks. */
SP_INLINE sp_int_vector sp_load_int8(const void *from, unsigned count)
{
    (void)count;
    const unsigned char *bytes = from;
    return (sp_int_vector){bytes[0], bytes[1], bytes[2], bytes[3]};
}

SP_INLINE sp_int_vector sp_load_int4(const void *from, unsigned count)
{
    (void)count;
    const unsigned char *bytes = from;
    return (sp_int_vector){bytes[0], bytes[0] >> 4, bytes[1], bytes[1] >> 4} & 15;
}

SP_INLINE sp_vector sp_broadcast_half(uint16_t half)
{
    return sp_broadcast(sp_from_fp16(half));
}

SP_INLINE void sp_stream(float *to, sp_vector value)
{
    sp_store(to, value, SP_LANES);
}

SP_INLINE unsigned sp_lane_bits(sp_int_vector mask)
{
    return (unsigned)((mask[0] & 1) | (mask[1] & 2) | (mask[2] & 4) | (mask[3] & 8));
}

SP_INLINE sp_vector sp_multiply_add(sp_vector a, sp_vector b, sp_vector c)
{
    return a * b + c;
}

SP_INLINE sp_vector sp_square_root(sp_vector value)
{
    return (sp_vector){sqrtf(value[0]), sqrtf(value[1]), sqrtf(value[2]), sqrtf(value[3])};
}

SP_INLINE float sp_sum_lanes(sp_vector value)
{
    return (value[0] + value[2]) + (value[1] + value[3]);
}

#include "base/alloc.h"
#include "base/arithmetic.h"
#include "base/half.h"
#include "base/sized.h"
#include "base/text.h"
#include "tests/support/allocations.h"
#include "tests/support/testing.h"

#include <inttypes.h>
#include <math.h>

static void chunk_shortens_the_last_pieces(void **state)
{
    static const struct {
        int64_t n, sizes[4];
    } cases[] = {
        {8, {2, 2, 2, 2}}, {21, {6, 6, 6, 3}},
        {5, {2, 2, 1, 0}}, {1, {1, 0, 0, 0}},
        {0, {0, 0, 0, 0}}, {INT64_MAX, {1LL << 61, 1LL << 61, 1LL << 61, (1LL << 61) - 1}},
    };
    (void)state;
    for (size_t c = 0; c < SP_COUNT(cases); c++) {
        int64_t offset = 0;
        for (int i = 0; i < 4; offset += cases[c].sizes[i++]) {
            const sp_range piece = sp_chunk(cases[c].n, 4, i);
            if (piece.offset != offset || piece.size != cases[c].sizes[i])
                fail_msg("piece %d of %" PRId64 " is %" PRId64 " at %" PRId64, i, cases[c].n,
                         piece.size, piece.offset);
        }
    }
}

static void sizes_stick_at_too_large(void **state)
{
    (void)state;
    assert_int_equal(sp_multiply(1LL << 31, 1LL << 31), 1LL << 62);
    assert_int_equal(sp_multiply(1LL << 32, 1LL << 31), SP_TOO_LARGE);
    assert_int_equal(sp_add(SP_TOO_LARGE, 1), SP_TOO_LARGE);
    assert_null(sp_alloc(SIZE_MAX / 2 + 2, 2));
}

typedef struct {
    const char *name;
    int fraction_bits, bias;
    uint16_t infinity;
    float (*widen)(uint16_t);
    uint16_t (*narrow)(float);
} half_type;

static const half_type half_types[] = {{"fp16", 10, 15, 0x7c00, sp_from_fp16, sp_to_fp16},
                                       {"bf16", 7, 127, 0x7f80, sp_from_bf16, sp_to_bf16}};

/* By the definition, under which infinity's bits are the next power of two. */
static double value_of(const half_type *type, unsigned bits)
{
    const int exponent = (int)(bits >> type->fraction_bits);
    const unsigned one = 1U << type->fraction_bits;
    return ldexp(bits % one + (exponent > 0 ? one : 0),
                 SP_MAX(exponent, 1) - type->bias - type->fraction_bits);
}

static void assert_narrows(const half_type *type, float value, unsigned bits)
{
    if (type->narrow(value) != bits || type->narrow(-value) != (bits | 0x8000))
        fail_msg("%s: %a gives 0x%04x, want 0x%04x", type->name, value, type->narrow(value), bits);
}

static void every_half_and_every_tie_rounds_to_nearest_even(void **state)
{
    (void)state;
    for (const half_type *type = half_types; type < half_types + SP_COUNT(half_types); type++) {
        for (unsigned bits = 0; bits < type->infinity; bits++) {
            const float value = (float)value_of(type, bits);
            const float tie = (float)((value_of(type, bits) + value_of(type, bits + 1)) / 2);
            assert_true(type->widen((uint16_t)bits) == value);
            assert_true(type->widen((uint16_t)(bits | 0x8000)) == -value);
            assert_narrows(type, value, bits);
            assert_narrows(type, nextafterf(tie, 0), bits);
            assert_narrows(type, tie, bits + bits % 2);
            assert_narrows(type, nextafterf(tie, INFINITY), bits + 1);
        }
        assert_narrows(type, INFINITY, type->infinity);
        assert_true(type->widen(type->infinity) == INFINITY);
        assert_true(isnan(type->widen(type->narrow(sp_bits_float(0x7f800001)))));
        assert_true(isnan(type->widen(type->narrow(sp_bits_float(0xffffffff)))));
    }
}

static void an_error_lists_its_faults_as_single_lines(void **state)
{
    shardplan_error *error = NULL, *more = NULL;
    (void)state;
    sp_add_fault(NULL, SHARDPLAN_INVALID, "unheard");
    assert_int_equal(shardplan_error_status(error), SHARDPLAN_OK);
    assert_string_equal(shardplan_error_message(error), "");
    sp_add_fault(&error, SHARDPLAN_IO_ERROR, "a\nb\x1b");
    sp_add_faults(&more, SHARDPLAN_INVALID, "second\nthird");
    sp_error_move(&error, more);
    assert_int_equal(shardplan_error_status(error), SHARDPLAN_IO_ERROR);
    assert_int_equal(shardplan_error_count(error), 3);
    assert_string_equal(shardplan_error_fault(error, 1), "second");
    assert_null(shardplan_error_fault(error, 3));
    assert_string_equal(shardplan_error_message(error), "a\\u000ab\\u001b\nsecond\nthird");
    shardplan_error_destroy(error);
}

static void a_fault_cannot_steer_a_terminal(void **state)
{
    /* NOLINTBEGIN(misc-misleading-bidirectional): they are escaped here */
    static const struct {
        const char *text, *shown;
    } cases[] = {
        {"\xc2\x9bK", "\\u009bK"},
        {"\x9bK\xe2\x80", "\\x9bK\\xe2\\x80"},
        {"x\xe2\x80\xaey\xe2\x81\xa6", "x\\u202ey\\u2066"},
        {"x\xc0\x80y", "x\\u0000y"},
        {"\"\\ \u00e9 \u8868 \U0001f600", "\"\\ \u00e9 \u8868 \U0001f600"},
    };
    /* NOLINTEND(misc-misleading-bidirectional) */
    (void)state;
    for (size_t c = 0; c < SP_COUNT(cases); c++) {
        shardplan_error *error = NULL;
        shardplan_error_add(&error, SHARDPLAN_INVALID, cases[c].text);
        assert_string_equal(shardplan_error_message(error), cases[c].shown);
        shardplan_error_destroy(error);
    }
}

static void an_error_without_memory_says_so(void **state)
{
    (void)state;
    bool failed = true;
    for (long n = 0; failed; n++) {
        shardplan_error *error = NULL;
        sp_fail_allocation(n);
        sp_add_fault(&error, SHARDPLAN_INVALID, "one");
        sp_add_fault(&error, SHARDPLAN_INVALID, "two");
        failed = sp_allocation_failed();
        assert_true(failed || n > 0);
        assert_string_equal(shardplan_error_message(error), failed ? "out of memory" : "one\ntwo");
        shardplan_error_destroy(error);
    }
}

static void sized_structs_may_be_older_or_newer(void **state)
{
    size_t ours[3], older[2] = {sizeof older, 7}, newer[4] = {sizeof newer, 7, 8, 0};
    shardplan_error *error = NULL;
    (void)state;
    assert_ok(sp_read_sized(ours, sizeof ours, newer, "thing", &error), &error);
    assert_true(ours[1] == 7 && ours[2] == 8);
    assert_ok(sp_read_sized(ours, sizeof ours, older, "thing", &error), &error);
    assert_true(ours[1] == 7 && ours[2] == 0);
    newer[3] = 1;
    assert_fails(sp_read_sized(ours, sizeof ours, newer, "thing", &error), &error,
                 SHARDPLAN_INVALID, "upgrade");

    const size_t written[3] = {0, 4, 5}, unset[2] = {0};
    assert_int_equal(sp_write_sized(older, written, sizeof written), SHARDPLAN_OK);
    assert_int_equal(sp_write_sized(newer, written, sizeof written), SHARDPLAN_OK);
    assert_true(older[0] == sizeof older && older[1] == 4);
    assert_true(newer[0] == sizeof newer && newer[2] == 5 && newer[3] == 0);
    assert_fails(sp_read_sized(ours, sizeof ours, unset, "thing", &error), &error,
                 SHARDPLAN_INVALID, "thing: the size is 0");
}

static void bytes_are_shown_in_binary_units(void **state)
{
    (void)state;
    assert_string_equal(sp_format_bytes(1023).text, "1023 B");
    assert_string_equal(sp_format_bytes(3LL << 29).text, "1.50 GiB");
    assert_string_equal(sp_format_bytes(INT64_MAX).text, "8.00 EiB");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(chunk_shortens_the_last_pieces),
        cmocka_unit_test(sizes_stick_at_too_large),
        cmocka_unit_test(every_half_and_every_tie_rounds_to_nearest_even),
        cmocka_unit_test(an_error_lists_its_faults_as_single_lines),
        cmocka_unit_test(a_fault_cannot_steer_a_terminal),
        cmocka_unit_test(an_error_without_memory_says_so),
        cmocka_unit_test(sized_structs_may_be_older_or_newer),
        cmocka_unit_test(bytes_are_shown_in_binary_units),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
